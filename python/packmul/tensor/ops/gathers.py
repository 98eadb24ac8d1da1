"""Indexing that takes whole blocks. Its results stay packed, with the same values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import is_plain
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.picks import PickedStorage
from packmul.tensor.ops.embedding import decode_rows
from packmul.tensor.ops.joins import is_readable, joined_input_order, positive_dim, repacked
from packmul.tensor.ops.table import are_ordinary, implements
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten
# Reading a row on its own costs as much as this many values of a whole tensor.
_CALL_COST = 1 << 16


@implements(aten.index.Tensor)
def index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not isinstance(tensor, PackedTensor) or len(indices) >= tensor.ndim:
        return NotImplemented
    first = indices[0]
    if len(indices) == 1 and first is not None and first.dtype in (torch.int64, torch.int32):
        if not are_ordinary(first):
            return NotImplemented
        # PyTorch checks the indices and resolves negative ones.
        return _take_rows(tensor, torch.arange(len(tensor), device=tensor.device)[first])
    # A mask of several dimensions may reach into the blocks.
    if any(i is not None and i.ndim > 1 and i.element_size() == 1 for i in indices):
        return NotImplemented
    # As in PyTorch, indices on the CPU serve any device.
    if not _is_bare(tensor, *(i for i in indices if i is not None and not is_plain(i))):
        return NotImplemented
    if (blocks := _rows_of_blocks(tensor)) is None:
        return NotImplemented
    on_host = [None if i is None else i.cpu() for i in indices]
    return _chosen_rows(aten.index.Tensor(blocks, on_host), tensor)


@implements(aten.select.int)
def select(tensor: PackedTensor, dim: int, place: int | torch.SymInt) -> Any:
    """A graph learns the value of a 0-d index only as it runs, so it can take no view there."""
    if not isinstance(place, torch.SymInt) or place.node.has_hint() or tensor.ndim < 2:
        return NotImplemented
    dim = positive_dim(dim, tensor)
    moved = tensor._geometry.permuted([dim, *(it for it in range(tensor.ndim) if it != dim)])
    places = torch.arange(tensor.shape[dim], device=tensor.device)
    chosen = places[places.new_full((1,), place)].squeeze(0)
    return _take_rows(PackedTensor._wrap(tensor._storage, moved, tensor.dtype), chosen)


@implements(aten.index_select.default)
def index_select(tensor: Tensor, dim: int, indices: Tensor) -> Any:
    if not isinstance(tensor, PackedTensor) or not 0 <= positive_dim(dim, tensor) < tensor.ndim - 1:
        return NotImplemented
    if not are_ordinary(indices):
        return NotImplemented
    chosen = torch.arange(tensor.shape[dim], device=tensor.device).index_select(0, indices)
    return index(tensor, [*[None] * positive_dim(dim, tensor), chosen])


def _rows_of_blocks(tensor: PackedTensor) -> Tensor | None:
    return tensor._storage.blocks("index", tensor._geometry)


def _chosen_rows(blocks: Tensor, source: PackedTensor) -> PackedTensor:
    """Some of the source's rows of blocks, as a tensor."""
    result = repacked(blocks, source, (*blocks.shape[:-1], source.shape[-1]))
    result._storage.additions = Additions(input_order=joined_input_order([source], 0)).or_none()
    return result


def _take_rows(tensor: PackedTensor, rows: Tensor) -> Tensor:
    storage, geometry = tensor._storage, tensor._geometry
    if tensor.ndim == 3 and rows.numel() != 0:
        upright = geometry.swapped() if tensor._geometry.is_transposed() else geometry
        if PickedStorage.can_pick_from(storage, upright):
            picked = PickedStorage(storage.duplicate(), upright, rows.flatten())
            view = Geometry.contiguous((*rows.shape, *upright.shape[1:]))
            view = view if upright is geometry else view.swapped()
            return PackedTensor._wrap(picked, view, tensor.dtype)
    # Only the CPU repacks, and a lookup must not wait for it.
    if not rows.is_cpu or not _is_bare(tensor, rows) or rows.numel() == 0:
        return decode_rows(tensor, rows)
    if not storage.has_rows_of_blocks(geometry):
        return decode_rows(tensor, rows)
    if rows.numel() * (_CALL_COST + tensor.numel() // len(tensor)) >= tensor.numel():
        blocks = _rows_of_blocks(tensor)[rows]  # type: ignore[index]
    else:
        views = [geometry.selected(row) for row in rows.flatten().tolist()]
        blocks = torch.stack([storage.blocks("index", view) for view in views])  # type: ignore[misc]
        blocks = blocks.view(*rows.shape, *blocks.shape[1:])
    result = _chosen_rows(blocks, tensor)
    result._storage.is_lookup = tensor.ndim == 2
    return result


def _is_bare(tensor: PackedTensor, *indices: Tensor | None) -> bool:
    """Whether its rows are only their blocks, and perhaps an order within each."""
    if not is_readable(tensor, *indices):
        return False
    if (additions := tensor._storage.additions) is None:
        return True
    is_only_order = not additions.has_changes and additions.input_scale is None
    return is_only_order and joined_input_order([tensor], 0) is not NotImplemented
