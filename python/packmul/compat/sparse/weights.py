"""Between PyTorch's qint8 weights, packed tensors, and the parts that TorchScript can hold."""

import torch
from torch import Tensor

from packmul._base.state_versions import check_version
from packmul._storage.geometry import Geometry
from packmul._storage.operators import as_arguments
from packmul._storage.signature import Signature
from packmul.blocks import from_blocks
from packmul.compat.sparse import checks
from packmul.integer import int8_codes
from packmul.sparse import sparsify
from packmul.tensor import PackedTensor

#: A packed weight as the operators take it: its storage's tensors, their layout, and its view.
Parts = tuple[list[Tensor], str, list[int]]
#: A packed weight as files hold it: a version, the format, the shape and the public bytes.
Stored = tuple[int, str, list[int], Tensor]

_VERSION = 1  # of a layer's whole pickled or scripted state
_MOST_TO_COPY = 4096  # int_repr() goes byte by byte, but starts faster than a view


def pack(
    weight: Tensor, bias: Tensor | None, block_rows: int, block_columns: int
) -> tuple[Parts, Tensor, Tensor | None]:
    """The packed weight, and copies of its scales and of the bias."""
    block = checks.block("set_weight_bias", block_rows, block_columns)
    scales = checks.weight_scales("set_weight_bias", weight)
    bias = checks.bias("set_weight_bias", bias, weight.shape[0])
    return pack_codes(codes_of(weight, torch.int8), scales, block), scales, bias


def pack_codes(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Parts:
    return _parts_of(sparsify(codes, block, scale=scales.float()))


def unpack(weight: list[Tensor], layout: str, view: list[int], scales: Tensor) -> Tensor:
    codes, _ = int8_codes(tensor_of(weight, layout, view))
    if scales.ndim == 0:
        return torch._make_per_tensor_quantized_tensor(codes, scales.item(), 0)
    zero_points = torch.zeros_like(scales, dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(codes, scales.clone(), zero_points, 0)


def store(weight: list[Tensor], layout: str, view: list[int]) -> Stored:
    packed = tensor_of(weight, layout, view)
    return _VERSION, packed.format, list(packed.shape), packed.to_blocks()


def restore(version: int, format: str, shape: list[int], blocks: Tensor) -> Parts:
    check_version(version, "sparse layer", 1, _VERSION)
    return _parts_of(from_blocks(blocks, format, shape))


def codes_of(quantized: Tensor, dtype: torch.dtype) -> Tensor:
    """Plain integers, only to be read, since they may be the same memory."""
    if quantized.numel() <= _MOST_TO_COPY:
        return quantized.int_repr()
    place = quantized.storage_offset(), quantized.shape, quantized.stride()
    return torch.empty(0, dtype=dtype, device="cpu").set_(quantized.untyped_storage(), *place)


def tensor_of(weight: list[Tensor], layout: str, view: list[int]) -> PackedTensor:
    storage = Signature.parse(layout).storage(weight)
    return PackedTensor._wrap(storage, Geometry.of_numbers(view), torch.float32)


def _parts_of(weight: PackedTensor) -> Parts:
    return as_arguments(weight._storage, weight._geometry)
