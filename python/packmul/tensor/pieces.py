"""Cuts packed tensors into pieces and puts pieces together, without rounding anything."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from packmul._base.formats import dense_format, has_own_rows
from packmul._native import Error
from packmul._storage import input_scales
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import stored_shape
from packmul.devices import cpu
from packmul.tensor.packed import PackedTensor


class CutStorage(Storage):
    """The whole blocks around one view. A copy may replace their other, unseen values."""

    __slots__ = ("view",)

    def __init__(self, storage: Storage, view: Geometry) -> None:
        super().__init__(storage.tiles, storage.header, storage.weight, storage.additions)
        self.view = view

    def snapshot(self) -> Storage:
        return CutStorage(self, self.view)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Storage:
        return CutStorage(super().mapped(change), self.view)

    def zeros(self, device: torch.device) -> Storage:
        return CutStorage(super().zeros(device), self.view)

    def receive(self, view: Geometry, source: Tensor) -> bool:
        if view != self.view or not isinstance(source, PackedTensor):
            return False
        if (own := own_copy(source))._geometry != view:
            return False
        self.write("copy_", own._storage)
        return True


def describe(tensor: PackedTensor) -> str:
    return f"{tensor._storage.format.name} {list(tensor.shape)}"


def own_copy(piece: PackedTensor) -> PackedTensor:
    """It holds only the blocks that the piece touches."""
    if 0 in piece.shape:
        return zeros_like(piece, piece.shape)
    if piece.is_meta:
        rectangle, view, additions = piece._storage.crop(piece._geometry)
        header = piece._storage.format, rectangle.rows, rectangle.columns, piece.scale
        storage = Storage.of_zeros(header, piece.device, additions)
    else:
        copy: PackedTensor = piece.detach().clone()  # type: ignore[assignment]
        storage, view = copy._storage, copy._geometry
    if not storage.is_filled_by(view.permuted(view.memory_order())):
        storage = CutStorage(storage, view)
    return PackedTensor._wrap(storage, view, piece.dtype)


def row_length(like: PackedTensor, shape: Sequence[int]) -> int | None:
    """Of the stored rows of a contiguous piece, if they do not depend on its first size."""
    format = like._storage.format
    if has_own_rows(format):
        columns = like._storage.columns
    else:
        columns = stored_shape((format.block_values << 10, *shape[1:]), format)[1]
    return columns if columns and len(shape) > 1 and prod(shape[1:]) % columns == 0 else None


def stored_sizes(like: PackedTensor, shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns that hold a contiguous tensor of this shape, in `like`'s format."""
    if (columns := row_length(like, shape)) is not None:
        return prod(shape) // columns, columns
    return stored_shape(shape, like._storage.format)


def zeros_like(like: PackedTensor, shape: Sequence[int]) -> PackedTensor:
    """Contiguous, with the same format, scale, input scale and input order."""
    additions = like._storage.additions and like._storage.additions.without_changes()
    header = like._storage.format, *stored_sizes(like, shape), like.scale
    storage = Storage.of_zeros(header, like.device, additions if prod(shape[1:]) else None)
    return PackedTensor._wrap(storage, Geometry.contiguous(shape), like.dtype)


def all_bytes(storage: Storage) -> Tensor:
    """Flat public bytes, in `dense_format`."""
    weight = storage.readable("sharding")
    return cpu.to_blocks(cpu.converted(weight, dense_format(storage.format)))


def placed(storage: Storage, view: Geometry, piece: PackedTensor) -> Storage:
    """The storage with the piece at the view, for those who will fill the rest with its fellows.

    Other values may change: the result takes the piece's format and scales, and all of each block
    that it touches. `check_holds` tells whether the fellows agreed on those.
    """
    source, format = piece._storage, piece._storage.format
    if source.additions is not None and source.additions.has_changes:
        raise Error(
            f"a {describe(piece)} with a delta or adapters cannot be cut anew. Quantize it again, "
            "or take its base()."
        )
    if storage.columns % format.block_values:
        raise _misfit(piece, storage)
    if dense_format(format) != dense_format(storage.format):
        storage = Storage.of_zeros((format, storage.rows, storage.columns, 1.0), storage.device)
    elif storage.format.is_sparse:
        format = storage.format
    origin = piece._geometry
    if is_transposed(view):
        view, origin = view.swapped(), origin.swapped()
    view, origin = view.without_window(), origin.without_window()
    weight, given = storage.readable("sharding"), source.readable("sharding")
    if (blocks := storage.family.placed(weight, view, given, origin)) is None:
        raise _misfit(piece, storage)
    result = Storage.of_rows(blocks, (format, storage.rows, storage.columns, source.scale))
    result.additions = _input_channels(storage, view, piece, origin)
    return result


def check_holds(storage: Storage, view: Geometry, piece: PackedTensor) -> None:
    found = storage.values("sharding", view, torch.float32)
    if not torch.equal(found.view(torch.int32), piece.dequantize(torch.float32).view(torch.int32)):
        raise Error(
            f"a {describe(piece)} cannot be joined with the other shards of its weight, since "
            "their formats or scales differ. Quantize a weight whole, and then shard it."
        )


def is_transposed(view: Geometry) -> bool:
    """As `Geometry.is_transposed`, but also for a shard of one column or none."""
    return len(view.shape) > 1 and view.strides[-2] == 1 and view.strides[-1] != 1


def _misfit(piece: PackedTensor, storage: Storage) -> Error:
    return Error(
        f"the blocks of a {describe(piece)} do not line up with those of the {storage.format.name} "
        "weight that is to hold it. Pack both alike."
    )


def _input_channels(
    storage: Storage, view: Geometry, piece: PackedTensor, origin: Geometry
) -> Additions | None:
    """The storage's input scale and order, once it holds the piece."""
    length = view.strides[-2] if len(view.shape) > 1 else storage.rows * storage.columns
    scale, order = piece._storage.input_scale, piece._storage.input_order
    if order is not None and not len(order) == length == view.shape[-1]:
        raise Error(f"the input channels of a {describe(piece)} with an input order cannot be cut.")
    if scale is not None:
        if (given := input_scales.of_columns(scale, origin)) is None:
            raise _misfit(piece, storage)
        old = storage.input_scale
        scale = old.clone() if old is not None and len(old) == length else given.new_ones(length)
        scale.narrow(0, view.offset % length, len(given)).copy_(given)
    return Additions(input_scale=scale, input_order=order).or_none()
