"""Operators that only rearrange whole blocks. Their results stay packed, with the same values."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from packmul._base.formats import dense_format
from packmul._base.tensors import is_plain, mixed_devices_error
from packmul._storage import input_orders
from packmul._storage.additions import Adapters, Additions
from packmul._storage.geometry import Geometry, Rectangle
from packmul._storage.input_scales import of_columns
from packmul._storage.operators import can_use_kernels
from packmul._storage.picks import PickedStorage
from packmul._storage.storage import Storage
from packmul.ops.embedding import decode_rows
from packmul.ops.table import are_ordinary, implements
from packmul.ops.views import swapped
from packmul.tensor import PackedTensor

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


@implements(aten.index_select.default)
def index_select(tensor: Tensor, dim: int, indices: Tensor) -> Any:
    if not isinstance(tensor, PackedTensor) or not 0 <= _positive(dim, tensor) < tensor.ndim - 1:
        return NotImplemented
    if not are_ordinary(indices):
        return NotImplemented
    chosen = torch.arange(tensor.shape[dim], device=tensor.device).index_select(0, indices)
    return index(tensor, [*[None] * _positive(dim, tensor), chosen])


@implements(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    parts = [part for part in tensors if isinstance(part, PackedTensor) and _is_readable(part)]
    kinds = {
        (dense_format(part._storage.format), part.scale, part.dtype, part.ndim) for part in parts
    }
    if len(parts) != len(tensors) or len(kinds) != 1:
        return NotImplemented
    for part in parts:
        if part.device != parts[0].device:
            raise mixed_devices_error("cat", "another part", part.device, parts[0].device)
    shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
    dim = _positive(dim, parts[0])
    like = min(parts, key=lambda part: part._storage.format.is_sparse)
    scale, order = _joined_input_scale(parts, dim), _joined_input_order(parts, dim)
    has_no_place = scale is NotImplemented or order is NotImplemented
    joins_scales = dim == like.ndim - 1 and not all(map(_can_be_continued, parts[:-1]))
    for read in (
        ()
        if joins_scales or has_no_place
        else (Storage.blocks, Storage.run_of_blocks)[: 1 + (dim == 0)]
    ):
        blocks = [read(part._storage, "cat", part._geometry) for part in parts]
        if all(some is not None for some in blocks):
            result = _repacked(torch.cat(blocks, dim), like, shape)  # type: ignore[arg-type]
            additions = _joined_additions(parts, dim, shape) or Additions()
            additions = additions._replace(input_scale=scale, input_order=order)
            result._storage.additions = additions.or_none()
            result._is_concatenation = len(parts) > 1
            return result
    if all(part._geometry.is_transposed() for part in parts):
        last = parts[0].ndim - 1
        result = cat([part.mT for part in parts], {last: last - 1, last - 1: last}.get(dim, dim))
        return result if result is NotImplemented else swapped(result)
    return NotImplemented


@implements(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if any(part.shape != tensors[0].shape for part in tensors):
        return NotImplemented
    return cat([part.unsqueeze(dim) for part in tensors], dim)


@implements(aten._unsafe_view.default)
def unsafe_view(tensor: PackedTensor, shape: Sequence[int]) -> PackedTensor:
    """`reshape` calls this on the copy that it made."""
    geometry = tensor.view(shape)._geometry  # type: ignore[attr-defined]
    return PackedTensor._wrap(tensor._storage, geometry, tensor.dtype)


def in_order(tensor: PackedTensor) -> PackedTensor | None:
    """A contiguous packed copy, unless that would cut through a block."""
    result = cat([tensor]) if not tensor._geometry.is_transposed() else NotImplemented
    return None if result is NotImplemented else result


def _can_be_continued(tensor: PackedTensor) -> bool:
    """Whether more columns would start with scales of their own."""
    format = tensor._storage.format
    if format.is_grouped:
        return tensor.shape[-1] % format.group_values == 0
    return not format.has_row_scales


def _joined_input_scale(parts: list[PackedTensor], dim: int) -> Any:
    """NotImplemented if the result's rows would differ in theirs."""
    if all(part._storage.input_scale is None for part in parts):
        return None
    scales = [
        torch.ones(part.shape[-1], device=part.device, dtype=torch.float32)
        if scale is None
        else of_columns(scale, part._geometry)
        for part in parts
        for scale in [part._storage.input_scale]
    ]
    return _joined_channels(scales, dim == parts[0].ndim - 1)


def _joined_input_order(parts: list[PackedTensor], dim: int) -> Any:
    """NotImplemented if the result's rows would differ in theirs."""
    if all(part._storage.input_order is None for part in parts):
        return None
    joins_columns = dim == parts[0].ndim - 1
    orders, first = [], 0
    for part in parts:
        own: Tensor | None = torch.arange(part.shape[-1], device=part.device)
        if (order := part._storage.input_order) is not None:
            own = input_orders.of_columns(order, part._geometry)
        orders.append(None if own is None else own + first)
        first += part.shape[-1] if joins_columns else 0
    return _joined_channels(orders, joins_columns)


def _joined_channels(lists: list[Tensor | None], joins_columns: bool) -> Any:
    known = [one for one in lists if one is not None]
    if len(known) < len(lists):
        return NotImplemented
    if joins_columns:
        joined = torch.cat(known)
    elif all(torch.equal(one, known[0]) for one in known):
        joined = known[0].clone()
    else:
        return NotImplemented
    return joined if len(joined) else None


def _joined_additions(parts: list[PackedTensor], dim: int, shape: torch.Size) -> Additions | None:
    """Adapters stay apart where the result is a matrix. Elsewhere they join the delta."""
    if all(part._storage.additions is None for part in parts):
        return None
    deltas: list[Tensor | None] = []
    placed: list[Adapters] = []
    starts = accumulate((part.shape[dim] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        additions, view = part._storage.additions or Additions(), part._geometry
        delta, adapters = additions.delta_at(view), additions.adapters
        if adapters and part.ndim == 2 and (own := view.rectangle(adapters.row_length)):
            row, column = (start, 0) if dim == 0 else (0, start)
            place = Rectangle(row, own.rows, column, own.columns)
            placed.append(adapters.within(own).placed(place, *shape))
        elif adapters:
            delta = additions.add_to(adapters.gains.new_zeros(()), view)
        deltas.append(delta)
    joined = None
    if kept := [delta for delta in deltas if delta is not None]:
        filled = [
            kept[0].new_zeros(p.shape) if d is None else d
            for p, d in zip(parts, deltas, strict=True)
        ]
        joined = torch.cat(filled, dim).flatten()
    noise = max((part._storage.additions or Additions()).noise for part in parts)
    return Additions(joined, reduce(Adapters.joined, placed) if placed else None, noise)


def _rows_of_blocks(tensor: PackedTensor) -> Tensor | None:
    return tensor._storage.blocks("index", tensor._geometry)


def _repacked(blocks: Tensor, like: PackedTensor, shape: Sequence[int]) -> PackedTensor:
    """Blocks of `like`'s format and scale, as a tensor."""
    storage = Storage.of_blocks(blocks, like._storage.format, tuple(shape), like.scale, like.device)
    return PackedTensor._wrap(storage, Geometry.contiguous(shape), like.dtype)


def _chosen_rows(blocks: Tensor, source: PackedTensor) -> PackedTensor:
    """Some of the source's rows of blocks, as a tensor."""
    result = _repacked(blocks, source, (*blocks.shape[:-1], source.shape[-1]))
    result._storage.additions = Additions(input_order=_joined_input_order([source], 0)).or_none()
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


def _is_readable(tensor: PackedTensor, *indices: Tensor | None) -> bool:
    return tensor.ndim > 0 and can_use_kernels(tensor._storage, *indices)


def _is_bare(tensor: PackedTensor, *indices: Tensor | None) -> bool:
    """Whether its rows are only their blocks, and perhaps an order within each."""
    if not _is_readable(tensor, *indices):
        return False
    if (additions := tensor._storage.additions) is None:
        return True
    is_only_order = not additions.has_changes and additions.input_scale is None
    return is_only_order and _joined_input_order([tensor], 0) is not NotImplemented


def _positive(dim: int, tensor: Tensor) -> int:
    return dim + tensor.ndim if dim < 0 else dim
