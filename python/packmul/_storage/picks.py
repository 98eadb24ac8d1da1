"""Matrices picked from a stack, as a mixture of experts picks one for each token."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from packmul._base.formats import has_own_rows
from packmul._base.internals import DisableTorchDispatch
from packmul._base.tensors import has_values
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import stored_shape


class PickedStorage(Storage):
    """`stack[picks]`. A product reads the stack itself. Anything else makes it copy the blocks."""

    __slots__ = ("picks", "stack", "view")

    def __init__(self, stack: Storage, view: Geometry, picks: Tensor) -> None:
        self.stack: Storage | None = stack  # until it has tiles of its own
        self.view, self.picks = view, picks
        self.device, self.format, self.scale = stack.device, stack.format, stack.scale
        self.kernels = stack.kernels
        self.additions, self.was_computed_with, self.is_lookup = None, False, False
        if self.is_traced:
            self.tiles, self.weight = stack.tiles, None
            self.rows, self.columns = picks.shape[0], prod(view.shape[1:])
        else:
            self.rows, self.columns = stored_shape(self.geometry.shape, stack.format)

    @staticmethod
    def can_pick_from(storage: Storage, stack: Geometry) -> bool:
        """Whether each matrix is whole blocks."""
        block, first = storage.format.block_values, stack.selected(0)
        if storage.additions is not None or type(storage) is PickedStorage or 0 in stack.shape:
            return False
        if has_own_rows(storage.format):
            return storage.has_rows_of_blocks(stack)
        counts = prod(first.shape), stack.offset, stack.strides[0]
        is_run = first.is_run() and not any(count % block for count in counts)
        return is_run or stack.in_blocks(block) is not None

    @property
    def is_traced(self) -> bool:
        """Whether the blocks or the picks are not at hand, so that it stays a description."""
        return self.stack is not None and not (self.stack.is_readable() and has_values(self.picks))

    @property
    def geometry(self) -> Geometry:
        return Geometry.contiguous((self.picks.shape[0], *self.view.shape[1:]))

    def matrices(self) -> list[Geometry]:
        return list(map(self.view.selected, self.picks.tolist()))

    def __getattr__(self, name: str) -> Any:
        if name not in ("tiles", "weight") or (stack := self.stack) is None:
            raise AttributeError(name)
        with DisableTorchDispatch():
            matrices, host = self.matrices(), stack.on_host("index")
            blocks: dict[Geometry, Any] = {m: host.any_blocks("index", m) for m in set(matrices)}
            picked = torch.stack([blocks[matrix] for matrix in matrices])
            own = Storage.of_blocks(
                picked, self.format, self.geometry.shape, self.scale, self.device
            )
        self.tiles, self.weight, self.stack = own.tiles, own.weight, None
        return getattr(own, name)

    def parts(self) -> dict[str, Tensor]:
        return {"tiles": self.tiles, "picks": self.picks} if self.is_traced else super().parts()

    def is_readable(self) -> bool:
        return not self.is_traced

    def is_shared(self) -> bool:
        return self.stack is None and super().is_shared()

    def snapshot(self) -> Storage:
        if self.stack is None or self.additions is not None:
            return super().snapshot()
        return PickedStorage(self.stack, self.view, self.picks)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Storage:
        if self.stack is None or not self.is_traced:
            return super().mapped(change)
        return PickedStorage(self.stack.mapped(change), self.view, change(self.picks))

    def take_values_of(self, other: Storage) -> None:
        super().take_values_of(other)
        self.stack = None


def picks_of(storage: Storage, batch: Geometry) -> tuple[Storage, Geometry, Tensor, bool] | None:
    """For all of some picks: their stack's storage and view, the picks, and whether it is mT."""
    if type(storage) is not PickedStorage or storage.stack is None or storage.additions is not None:
        return None
    if batch not in (upright := storage.geometry, upright.swapped()):
        return None
    return storage.stack, storage.view, storage.picks, batch != upright


def unpicked(storage: Storage, view: Geometry) -> tuple[Storage, Geometry]:
    """A view of a single pick as the same view of its stack, which spares the copy."""
    if type(storage) is not PickedStorage or storage.stack is None or storage.additions is not None:
        return storage, view
    if len(storage.picks) != 1 or not (matrix := storage.matrices()[0]).is_run():
        return storage, view
    return storage.stack, view._replace(offset=matrix.offset + view.offset)
