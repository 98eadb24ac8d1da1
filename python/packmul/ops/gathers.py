"""Operators that only rearrange whole blocks. Their results stay packed, with the same values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul import _kernels
from packmul._geometry import Geometry
from packmul._storage import Storage
from packmul._tiling import stored_shape
from packmul.ops.embedding import decode_rows
from packmul.ops.table import can_use_kernels, implements
from packmul.tensor import PackedTensor

aten = torch.ops.aten
# Reading a row on its own costs as much as this many values of a whole tensor.
_CALL_COST = 1 << 16


@implements(aten.index.Tensor)
def index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not isinstance(tensor, PackedTensor) or len(indices) >= tensor.ndim:
        return NotImplemented
    if not _is_readable(tensor) or not can_use_kernels(*indices):
        return NotImplemented
    first = indices[0]
    if len(indices) == 1 and first is not None and first.dtype in (torch.int64, torch.int32):
        # PyTorch checks the indices and resolves negative ones.
        return _take_rows(tensor, torch.arange(len(tensor), device="cpu")[first])
    blocks = rows_of_blocks(tensor)
    # A mask of several dimensions may reach into the blocks.
    if blocks is None or any(
        i is not None and i.ndim > 1 and i.element_size() == 1 for i in indices
    ):
        return NotImplemented
    return repacked(aten.index.Tensor(blocks, indices), tensor)


@implements(aten.index_select.default)
def index_select(tensor: Tensor, dim: int, indices: Tensor) -> Any:
    if not isinstance(tensor, PackedTensor) or not 0 <= _positive(dim, tensor) < tensor.ndim - 1:
        return NotImplemented
    if not can_use_kernels(indices):
        return NotImplemented
    chosen = torch.arange(tensor.shape[dim], device="cpu").index_select(0, indices)
    return index(tensor, [*[None] * _positive(dim, tensor), chosen])


@implements(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    parts = [part for part in tensors if isinstance(part, PackedTensor) and _is_readable(part)]
    kinds = {(part.format, part.scale, part.dtype, part.ndim) for part in parts}
    if len(parts) != len(tensors) or len(kinds) != 1:
        return NotImplemented
    shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
    for read in (rows_of_blocks, run_of_blocks)[: 2 if _positive(dim, parts[0]) == 0 else 1]:
        blocks = [some for part in parts if (some := read(part)) is not None]
        if len(blocks) == len(parts):
            return repacked(torch.cat(blocks, _positive(dim, parts[0])), parts[0], shape)
    return NotImplemented


@implements(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if not 0 <= dim < tensors[0].ndim or any(part.shape != tensors[0].shape for part in tensors):
        return NotImplemented
    return cat([part.unsqueeze(dim) for part in tensors], dim)


@implements(aten._unsafe_view.default)
def unsafe_view(tensor: PackedTensor, shape: Sequence[int]) -> PackedTensor:
    """`reshape` calls this on the copy that it made."""
    shadow = torch.empty_strided(tensor.shape, tensor.stride(), device="meta").view(shape)
    geometry = Geometry.of(shadow)._replace(offset=tensor._geometry.offset)
    return PackedTensor._wrap(tensor._storage, geometry, tensor.dtype)


def rows_of_blocks(tensor: PackedTensor) -> Tensor | None:
    return tensor._storage.blocks("read", tensor._geometry) if _is_readable(tensor) else None


def run_of_blocks(tensor: PackedTensor) -> Tensor | None:
    return tensor._storage.run_of_blocks("read", tensor._geometry) if _is_readable(tensor) else None


def repacked(
    blocks: Tensor, like: PackedTensor, shape: Sequence[int] | None = None
) -> PackedTensor:
    """Blocks of `like`'s format and scale, as a tensor. Without a shape they are rows of blocks."""
    format = like._storage.format
    if shape is None:
        shape = (*blocks.shape[:-1], blocks.shape[-1] // format.block_bytes * format.block_values)
    flat = blocks.contiguous().view(-1).numpy()
    weight = _kernels.from_blocks(flat, format, *stored_shape(shape, format)).scaled(like.scale)
    return PackedTensor._wrap(Storage.of_weight(weight), Geometry.contiguous(shape), like.dtype)


def _take_rows(tensor: PackedTensor, rows: Tensor) -> Tensor:
    storage, geometry = tensor._storage, tensor._geometry
    if rows.numel() == 0 or geometry.in_blocks(storage.format.block_values) is None:
        return decode_rows("index", tensor, rows)
    if rows.numel() * (_CALL_COST + tensor.numel() // len(tensor)) >= tensor.numel():
        return repacked(tensor.to_blocks()[rows], tensor)
    blocks = torch.stack([tensor[row].to_blocks() for row in rows.flatten().tolist()])  # type: ignore[attr-defined]
    return repacked(blocks.view(*rows.shape, *blocks.shape[1:]), tensor)


def _is_readable(tensor: PackedTensor) -> bool:
    return tensor._storage.weight is not None and tensor.ndim > 0 and can_use_kernels()


def _positive(dim: int, tensor: Tensor) -> int:
    return dim + tensor.ndim if dim < 0 else dim
