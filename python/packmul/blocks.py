"""Between packed tensors and their public bytes or values."""

import operator
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._base.formats import format_info, has_own_rows
from packmul._base.tensors import check_dtype, cpu_values
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage, checked_scale
from packmul._storage.tiling import stored_shape
from packmul.devices import cpu
from packmul.tensor import PackedTensor

RawBlocks = Tensor | NDArray[np.uint8] | bytes | bytearray | memoryview


def from_blocks(
    raw: RawBlocks,
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    scale: float | Tensor = 1.0,
    *,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
) -> PackedTensor:
    """Copies blocks in a format's public layout, as GGUF files hold them, into a packed tensor.

    ggml's blocks may span rows. The values are the blocks' times `scale`. The keywords are those of
    `quantize`.
    """
    info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=scale_dtype)
    check_dtype("from_blocks", "the dtype", dtype)
    try:
        sizes = [operator.index(size) for size in shape]
    except TypeError:
        raise Error(f"from_blocks: the shape must be a list of integers, not {shape!r}.") from None
    check_shape("from_blocks", sizes)
    factor, blocks = checked_scale("from_blocks", scale), _bytes(raw)
    if prod(sizes) % info.block_values:
        raise Error(
            f"from_blocks: {info.name} has blocks of {info.block_values} values, which do not "
            f"divide the {prod(sizes)} of shape {sizes}."
        )
    rows, columns = matrix_shape(sizes) if has_own_rows(info) else stored_shape(sizes, info)
    size = rows * info.row_bytes(columns)
    if blocks.size != size and not info.is_sparse:
        raise Error(
            f"from_blocks: shape {sizes} in {info.name} takes {size} bytes, not {blocks.size}."
        )
    weight = cpu.from_blocks(blocks, info, rows, columns).scaled(factor)
    storage = Storage.of_weight(weight, None, device_of(raw))
    return PackedTensor._wrap(storage, Geometry.contiguous(sizes), dtype)


def device_of(given: object) -> torch.device:
    """Where what is packed from it belongs."""
    return given.device if isinstance(given, Tensor) else torch.device("cpu")


def to_blocks(weight: PackedTensor) -> Tensor:
    """The same as `weight.to_blocks()`."""
    return _packed("to_blocks", weight).to_blocks()


def dequantize(weight: PackedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `weight.dequantize(dtype)`."""
    return _packed("dequantize", weight).dequantize(dtype)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    *leading, columns = Geometry.contiguous(shape).without_window().shape
    return prod(leading), columns


def check_shape(operation: str, shape: Sequence[int]) -> None:
    if not shape:
        raise Error(f"{operation}: a weight needs at least one dimension.")
    if min(shape) < 0 or prod(max(1, size) for size in shape) >= 2**63:
        raise Error(f"{operation}: a weight cannot have the shape {list(shape)}.")


def _bytes(raw: RawBlocks) -> NDArray[np.uint8]:
    if isinstance(raw, bytes | bytearray | memoryview):
        return np.frombuffer(raw if memoryview(raw).c_contiguous else bytes(raw), np.uint8)
    if not isinstance(raw, Tensor | np.ndarray):
        raise Error(
            f"from_blocks: the blocks must be a tensor, array or bytes, not {type(raw).__name__}."
        )
    if raw.dtype != (torch.uint8 if isinstance(raw, Tensor) else np.uint8):
        raise Error(f"from_blocks: the blocks must be uint8, not {raw.dtype}.")
    if isinstance(raw, Tensor):
        raw = cpu_values("from_blocks", "the blocks", raw).numpy()
    return np.ascontiguousarray(raw).reshape(-1)


def _packed(operation: str, weight: object) -> PackedTensor:
    if not isinstance(weight, PackedTensor):
        raise Error(f"{operation}: the weight must be packed, not a {type(weight).__name__}.")
    return weight
