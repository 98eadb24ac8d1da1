"""Adds, rescales and removes a storage's low-rank adapters."""

import torch
from torch import Tensor

from packmul._native import Error
from packmul._storage.additions import Adapters, Additions
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage, checked_scale


def add(
    storage: Storage, view: Geometry, name: str, down: Tensor, up: Tensor, scale: float
) -> None:
    if not isinstance(name, str):
        raise Error(f"add_adapter: the name must be a string, not {name!r}.")
    if name in dict(storage.terms):
        raise Error(f"add_adapter: the weight already has an adapter named {name!r}.")
    if len(view.shape) < 2 or any(size != 1 for size in view.shape[2:]):
        raise Error(f"add_adapter: the weight must be a matrix, not {list(view.shape)}.")
    matrix = view.without_window()
    new = _checked(storage, matrix, name, down, up, checked_scale("add_adapter", scale))
    if matrix.shape[1] > 1 and matrix.strides[1] != 1:
        matrix, new = matrix.transposed(), new.transposed()

    present = storage.additions and storage.additions.adapters
    values = storage.rows * storage.columns
    row_length = present.row_length if present else max(matrix.strides[0], matrix.shape[1])
    rectangle = matrix.rectangle(row_length)
    if rectangle is None or values % row_length:
        raise Error("add_adapter: the view must be a range of its weight's rows and columns.")
    new = new.placed(rectangle, values // row_length, row_length)
    _install("add_adapter", storage, present.joined(new) if present else new)


def rescale(storage: Storage, name: str, scale: float) -> None:
    adapters = _holding("rescale_adapter", storage, name)
    scale = checked_scale("rescale_adapter", scale)
    _install("rescale_adapter", storage, adapters.rescaled(name, scale))


def remove(storage: Storage, name: str) -> None:
    _install("remove_adapter", storage, _holding("remove_adapter", storage, name).without(name))


def _checked(
    storage: Storage, matrix: Geometry, name: str, down: Tensor, up: Tensor, scale: float
) -> Adapters:
    if not all(isinstance(f, Tensor) and f.is_floating_point() and f.ndim > 1 for f in (down, up)):
        raise Error("add_adapter: down and up must be matrices of floats.")
    (rows, columns), rank = matrix.shape, len(down)
    down, up = down.detach().flatten(1), up.detach().flatten(1)
    if 0 in (rank, rows, columns) or down.shape != (rank, columns) or up.shape != (rows, rank):
        raise Error(
            f"add_adapter: a {rows} x {columns} weight takes a down of [rank, {columns}] and an up "
            f"of [{rows}, rank], not {list(down.shape)} and {list(up.shape)}."
        )
    down, up = (
        torch.empty(f.shape, device=storage.device, dtype=torch.float32).copy_(f)
        for f in (down, up)
    )
    if not down.is_meta and not (down.isfinite().all() and up.isfinite().all()):
        raise Error(f"add_adapter: the factors of {name!r} hold NaN or Inf.")
    return Adapters(down, up, down.new_full((rank,), scale), ((name, rank),))


def _holding(operation: str, storage: Storage, name: str) -> Adapters:
    adapters = storage.additions and storage.additions.adapters
    if adapters is None or name not in dict(adapters.terms):
        names = list(dict(storage.terms))
        raise Error(f"{operation}: the weight has no adapter named {name!r}, only {names}.")
    return adapters


def _install(operation: str, storage: Storage, adapters: Adapters | None) -> None:
    storage.check_is_private(operation)
    storage.additions = (storage.additions or Additions())._replace(adapters=adapters).or_none()
