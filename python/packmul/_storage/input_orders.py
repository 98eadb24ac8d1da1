"""A permutation of the input channels: the tiles' column j is the tensor's column order[j].

Its rows need not be the stored rows. Geometries and all other additions count the tensor's columns.
"""

import torch
from torch import Tensor

from packmul._base.tensors import cpu_values
from packmul._native import Error
from packmul._storage.geometry import Geometry


def checked(operation: str, order: object, columns: int) -> Tensor:
    """An int64 copy that names each column once."""
    try:
        given = torch.as_tensor(order, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        kind = type(order).__name__
        raise Error(f"{operation}: the input order must be integers, not {kind}.") from None
    is_integer = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    if given.shape != (columns,) or not is_integer:
        raise Error(
            f"{operation}: the input order is an integer for each of the {columns} input "
            f"channels, not {given.dtype} of shape {list(given.shape)}."
        )
    with torch.inference_mode(False):
        values = cpu_values(operation, "the input order", given).to(torch.int64, copy=True)
    is_named = torch.zeros(columns, dtype=torch.bool, device="cpu")
    is_named[values[(values >= 0) & (values < columns)]] = True
    if not is_named.all():
        raise Error(
            f"{operation}: the input order must be a permutation of 0 to {columns - 1}, but it "
            f"lacks {int(is_named.int().argmin())}."
        )
    return values


def placed(order: Tensor, first: int, length: int) -> Tensor:
    """Among `length` columns of which the others stay where they are."""
    whole = torch.arange(length, device=order.device)
    whole[first : first + len(order)] = order + first
    return whole


def of_columns(order: Tensor, view: Geometry) -> Tensor | None:
    """The order along the view's last dimension, if the tiles have its columns side by side."""
    if view.in_rows(len(order)) is None:
        return None
    first, count = view.offset % len(order), view.columns
    if count == len(order):
        return order
    own = order[first : first + count] - first
    return own if not own.is_meta and ((own >= 0) & (own < count)).all() else None


def whole_rows(order: Tensor, matrix: Geometry) -> tuple[Geometry, slice] | None:
    """The matrix with all columns, and which of those it has. None if it runs across the rows."""
    length = len(order)
    if matrix.in_rows(length) is None:
        return None
    (rows, columns), first = matrix.shape, matrix.offset % length
    stride = matrix.strides[0] if rows > 1 else length
    whole = Geometry((rows, length), (stride, 1), matrix.offset - first)
    return whole, slice(first, first + columns)
