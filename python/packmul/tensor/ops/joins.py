"""`cat` and `stack` of whole blocks. Their results stay packed, with the same values."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from packmul._base.formats import dense_format
from packmul._base.tensors import mixed_devices_error
from packmul._storage import input_orders, input_scales
from packmul._storage.additions import Adapters, Additions
from packmul._storage.geometry import Geometry, Rectangle
from packmul._storage.operators import can_use_kernels
from packmul._storage.storage import Storage
from packmul.tensor.ops.table import implements
from packmul.tensor.ops.views import swapped
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten


@implements(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    parts = [part for part in tensors if isinstance(part, PackedTensor) and is_readable(part)]
    kinds = {
        (dense_format(part._storage.format), part.scale, part.dtype, part.ndim) for part in parts
    }
    if len(parts) != len(tensors) or len(kinds) != 1:
        return NotImplemented
    for part in parts:
        if part.device != parts[0].device:
            raise mixed_devices_error("cat", "another part", part.device, parts[0].device)
    shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
    dim = positive_dim(dim, parts[0])
    like = min(parts, key=lambda part: part._storage.format.is_sparse)
    scale, order = _joined_input_scale(parts, dim), joined_input_order(parts, dim)
    has_no_place = scale is NotImplemented or order is NotImplemented
    joins_scales = dim == like.ndim - 1 and not all(map(_can_be_continued, parts[:-1]))
    readers = [Storage.blocks, Storage.run_of_blocks] if dim == 0 else [Storage.blocks]
    for read in [] if joins_scales or has_no_place else readers:
        blocks = [read(part._storage, "cat", part._geometry) for part in parts]
        if all(some is not None for some in blocks):
            result = repacked(torch.cat(blocks, dim), like, shape)  # type: ignore[arg-type]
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
    family, columns = tensor._storage.family, tensor.shape[-1]
    return family.even_block(columns) is not None or family.format.row_bytes(columns) == 0


def _joined_input_scale(parts: list[PackedTensor], dim: int) -> Any:
    """NotImplemented if the result's rows would differ in theirs."""
    if all(part._storage.input_scale is None for part in parts):
        return None
    scales = [
        torch.ones(part.shape[-1], device=part.device, dtype=torch.float32)
        if scale is None
        else input_scales.of_columns(scale, part._geometry)
        for part in parts
        for scale in [part._storage.input_scale]
    ]
    return _joined_channels(scales, dim == parts[0].ndim - 1)


def joined_input_order(parts: list[PackedTensor], dim: int) -> Any:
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


def repacked(blocks: Tensor, like: PackedTensor, shape: Sequence[int]) -> PackedTensor:
    """Blocks of `like`'s format and scale, as a tensor."""
    storage = Storage.of_blocks(blocks, like._storage.format, tuple(shape), like.scale, like.device)
    return PackedTensor._wrap(storage, Geometry.contiguous(shape), like.dtype)


def is_readable(tensor: PackedTensor, *indices: Tensor | None) -> bool:
    return tensor.ndim > 0 and can_use_kernels(tensor._storage, *indices)


def positive_dim(dim: int, tensor: Tensor) -> int:
    return dim + tensor.ndim if dim < 0 else dim
