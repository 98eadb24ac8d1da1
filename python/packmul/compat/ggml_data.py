"""Between the arrays of the `gguf` package and the one tensor that a GGMLTensor keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from packmul._base.formats import format_info, formats
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import stored_shape
from packmul.blocks import from_blocks
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.tensor import PackedTensor


def hold(data: Tensor, format: str, shape: torch.Size, compute_dtype: torch.dtype) -> Tensor:
    """The values: packed, or the data itself if it is numbers that no product would convert."""
    number_type = PLAIN_DTYPES.get(format)
    if number_type is None and format not in formats():
        raise Error(f"GGMLTensor: {format.upper()} is not a type that weights are stored in.")
    if data.dtype not in (torch.uint8, number_type):
        raise Error(f"GGMLTensor: {format.upper()} data cannot be {data.dtype}.")
    if number_type is None:
        info = format_info(format)
        needed = shape.numel() / info.block_values * info.block_bytes
    else:
        needed = shape.numel() * number_type.itemsize
    if data.nbytes != needed:
        raise Error(
            f"GGMLTensor: shape {list(shape)} in {format.upper()} takes {needed:.12g} bytes, but "
            f"the data has {data.nbytes}."
        )
    flat = data.detach().reshape(-1)
    is_converted = len(shape) == 2 and number_type != compute_dtype and format in formats()
    if number_type is not None and not is_converted:
        return flat.view(number_type).view(shape)
    dtype = compute_dtype if compute_dtype in DTYPES else torch.float32
    raw = flat.view(torch.uint8)
    if raw.is_meta:
        info = format_info(format)
        storage = Storage.of_tiles(raw, (info, *stored_shape(shape, info), 1.0))
        return PackedTensor._wrap(storage, Geometry.contiguous(shape), dtype)
    return from_blocks(raw, format, shape, dtype)


def public_data(held: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse of `hold`, given the data's shape and dtype."""
    if held.is_meta:
        return torch.empty(shape, dtype=dtype, device="meta")
    if isinstance(held, PackedTensor):
        held = held.to_blocks()
    return held.reshape(-1).view(dtype).view(shape)


def dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, PackedTensor) else tensor
