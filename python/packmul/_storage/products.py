"""Products and lookups of plain tensors with any view of a storage that has values."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from packmul._base.fallbacks import report_fallback
from packmul._base.precision import current_precision, precision
from packmul._native import Error, Precision, Weight
from packmul._storage import input_orders, input_scales
from packmul._storage.additions import Adapters, Additions
from packmul._storage.geometry import Geometry, row_sets
from packmul._storage.picks import batch_of, picked_rows, unpicked
from packmul._storage.storage import Storage
from packmul.devices.products import DeviceKernels
from packmul.devices.weight import DeviceWeight

_SLAB_VALUES = 1 << 19
# In a call of up to this many rows, each gets the bits that it would get alone.
_MOST_INDEPENDENT_ROWS = 16
# The kernels leave so much room under the error contract's bounds.
_LEAST_SHARE_LEFT = 0.98


def linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias` in x's dtype, for x of any rank and a bias with a value an output."""
    # The usual cases take no detour: at one row, each step here would cost a percent.
    columns = storage.columns
    is_whole = matrix == ((storage.rows, columns), (columns, 1), 0)
    if (additions := storage.additions) is None:
        if is_whole and (weight := storage.weight) is not None:
            return storage.kernels.linear(x, weight, bias)
        return _tile_linear(x, storage, matrix, bias)
    delta, adapters, _, scale, order = additions
    has_own_rows = adapters is None or adapters.row_length == columns
    if is_whole and delta is None and has_own_rows and additions.input_channels == columns:
        if order is not None:
            x = input_orders.gathered(x, order)
            scale = None if scale is None else scale.index_select(0, order)
            if adapters is not None:
                adapters = adapters._replace(down=input_orders.gathered(adapters.down, order))
        return _kernel_linear(x, storage, storage.operand("linear"), bias, scale, adapters)
    return _linear_with_additions(x, storage, additions, matrix, bias)


def batched_linear(x: Tensor, storage: Storage, batch: Geometry) -> Tensor:
    """`x[i] @ batch[i].T`. Inputs that meet the same matrix share one pass over it."""
    if not x.is_cpu and (picked := picked_rows(storage, batch)) is not None:
        stack, rectangle, picks, is_transposed = picked
        kernels, weight = stack.kernels, stack.operand("bmm").slice(*rectangle)
        assert isinstance(kernels, DeviceKernels)
        assert isinstance(weight, DeviceWeight)
        rows = batch.shape[2 if is_transposed else 1]
        if (y := kernels.picked_linear(x, weight, rows, picks, is_transposed)) is not None:
            return y
    storage, matrices = batch_of(storage, batch)
    places: dict[Geometry, list[int]] = defaultdict(list)
    for place, matrix in enumerate(matrices):
        places[matrix].append(place)
    if len(places) == 1:
        return linear(x, storage, matrices[0], None)
    y = x.new_empty(*x.shape[:2], batch.shape[1])
    for matrix, some in places.items():
        index = some[0] if len(some) == 1 else torch.tensor(some, device=x.device)
        y[index] = linear(x[index], storage, matrix, None)
    return y


def scaled_sum(
    x: Tensor, storage: Storage, view: Geometry, bias: Tensor, beta: float, alpha: float
) -> Tensor:
    """`alpha * x @ view.mT + beta * bias`, for a matrix or a batch of them, and x in float32."""

    def multiply() -> Tensor:
        if len(view.shape) == 3:
            return batched_linear(x, storage, view) * alpha
        return linear(x, *unpicked(storage, view), None) * alpha

    # Not one fused addition, which would round the ends of PyTorch's vectors otherwise.
    product, added = multiply(), bias.float() * beta
    y = product + added
    if (rows := _cancelled_rows(product, y)) is None:
        return y
    with precision("exact"):
        return (multiply() + added).where(rows.unsqueeze(-1), y)


def grouped_linear(x: Tensor, storage: Storage, stack: Geometry, ends: Sequence[int]) -> Tensor:
    """Each matrix multiplies the rows of x up to its end. Rows beyond the last give zeros."""
    bounds = [0, *ends, len(x)]
    if bounds != sorted(bounds):
        raise Error(f"grouped_mm: the offsets must rise from 0 to at most {len(x)}, not {ends}.")
    parts = [
        linear(x[start:end], storage, stack.selected(index), None)
        for index, (start, end) in enumerate(pairwise(bounds[:-1]))
        if start < end
    ]
    return torch.cat([*parts, x.new_zeros(bounds[-1] - bounds[-2], stack.shape[1])])


def uint8_linear(
    storage: Storage, matrix: Geometry, x: Tensor, bias: Tensor | None, *numbers: Any
) -> Tensor:
    """`numbers` are the last arguments of `cpu.uint8_linear`."""
    weight = storage.operand("uint8_linear")
    if matrix != ((storage.rows, storage.columns), (storage.columns or 1, 1), 0):
        if (rectangle := matrix.rectangle(storage.columns)) is None:
            raise Error("uint8_linear: this view's rows are not the weight's. Is it transposed?")
        weight = weight.slice(*rectangle)
    return storage.kernels.uint8_linear(x, weight, bias, *numbers)


def look_up(
    operation: str, storage: Storage, table: Geometry, indices: Tensor, dtype: torch.dtype
) -> Tensor:
    """`table[indices]` as a dense tensor. It decodes only those rows."""
    stored, places = table, None
    if (order := storage.input_order) is not None:
        if len(table.shape) != 2 or (found := input_orders.whole_rows(order, table)) is None:
            return _look_up_one_by_one(operation, storage, table, indices, dtype)
        stored, places = found[0], input_orders.inverse(order)[found[1]]
    if len(rectangles := row_sets(stored, storage.columns)) != 1:
        return _look_up_one_by_one(operation, storage, table, indices, dtype)
    weight, additions = storage.operand(operation).slice(*rectangles[0]), storage.additions
    if additions is None:
        return storage.kernels.dequantize_rows(weight, indices, dtype)
    rows = storage.kernels.dequantize_rows(weight, indices, torch.float32)
    if places is not None:
        rows = input_orders.gathered(rows, places)
    if additions.input_scale is not None:
        if (scale := input_scales.of_columns(additions.input_scale, table)) is None:
            return _look_up_one_by_one(operation, storage, table, indices, dtype)
        rows /= scale
    if (delta := additions.delta_at(table)) is not None:
        rows += torch.embedding(delta, indices)
    if additions.adapters is not None:
        if (adapters := _adapters_of(additions.adapters, table)) is None:
            return _look_up_one_by_one(operation, storage, table, indices, dtype)
        rows += (torch.embedding(adapters.up, indices) * adapters.gains) @ adapters.down
    return rows.to(dtype)


def _look_up_one_by_one(
    operation: str, storage: Storage, table: Geometry, indices: Tensor, dtype: torch.dtype
) -> Tensor:
    wanted, places = indices.unique(return_inverse=True)
    rows = indices.new_empty((len(wanted), *table.shape[1:]), dtype=dtype)
    for place, index in enumerate(wanted.tolist()):
        if not 0 <= index < table.shape[0]:
            raise Error(
                f"{operation}: index {index} is out of range for a weight of {table.shape[0]} rows."
            )
        rows[place] = storage.values(operation, table.selected(index), dtype)
    return torch.embedding(rows.flatten(1), places).view(*indices.shape, *table.shape[1:])


def _kernel_linear(
    x: Tensor,
    storage: Storage,
    weight: Weight | DeviceWeight,
    bias: Tensor | None,
    scale: Tensor | None,
    adapters: Adapters | None,
) -> Tensor:
    if adapters is None:
        return storage.kernels.linear(x, weight, bias, scale)
    # The kernel divides x before the adapters see it.
    down = adapters.down if scale is None else adapters.down * scale
    return storage.kernels.low_rank_linear(x, weight, bias, down, *adapters[1:3], scale=scale)


def _scaled_linear(
    x: Tensor, storage: Storage, scale: Tensor, matrix: Geometry, bias: Tensor | None
) -> Tensor:
    """With no addition but the input scale and order."""
    if (along := input_scales.of_columns(scale, matrix)) is not None:
        if (weight := _rectangle_of(storage, matrix)) is not None:
            return storage.kernels.linear(x, weight, bias, along)
        return _stored_linear(x.float() / along, storage, matrix, bias).to(x.dtype)
    if (along := input_scales.of_columns(scale, matrix.transposed())) is not None:
        with _unchecked(x):
            y = _stored_linear(x.float(), storage, matrix, None) / along
    else:
        report_fallback("a product", storage.format.name, matrix.shape)
        y = _dense_linear(x.float(), storage.base_values("linear", matrix, torch.float32))
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _rectangle_of(storage: Storage, matrix: Geometry) -> Weight | DeviceWeight | None:
    """The tiles of a view that a kernel takes in one piece."""
    rectangles = row_sets(matrix, storage.columns) if storage.input_order is None else ()
    return storage.operand("linear").slice(*rectangles[0]) if len(rectangles) == 1 else None


def _stored_linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    """With no addition but the input order."""
    if (order := storage.input_order) is None or 0 in matrix.shape:
        return _tile_linear(x, storage, matrix, bias)
    # A range of the tensor's columns may lie anywhere in the tiles, so the kernels take them all.
    tiles = Storage(storage.tiles, storage.header, storage.weight)
    if (found := input_orders.whole_rows(order, matrix)) is not None:
        whole, columns = found
        if whole.shape != matrix.shape:
            x = torch.constant_pad_nd(x, (columns.start, len(order) - columns.stop))
        return _tile_linear(input_orders.gathered(x, order), tiles, whole, bias)
    if (found := input_orders.whole_rows(order, matrix.transposed())) is not None:
        whole, columns = found
        is_all = bias is None and whole.transposed().shape == matrix.shape
        with nullcontext() if is_all else _unchecked(x):
            y = _tile_linear(x.float(), tiles, whole.transposed(), None)
        y = input_orders.gathered(y, input_orders.inverse(order)[columns])
    else:
        y = x.new_zeros(*x.shape[:-1], matrix.shape[0], dtype=torch.float32)
        _add_slabs(y, x.float(), storage, matrix)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _tile_linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    weight = storage.operand("linear")
    if rectangles := row_sets(matrix, storage.columns):
        if len(rectangles) > 1:
            parts = [weight.slice(*rectangle) for rectangle in rectangles]
            return storage.kernels.interleaved_linear(x, parts, bias)
        if matrix.shape != (storage.rows, storage.columns):
            weight = weight.slice(*rectangles[0])
        return storage.kernels.linear(x, weight, bias)
    parts = [weight.slice(*rectangle) for rectangle in row_sets(matrix, storage.columns, True)]
    if len(parts) == 1:
        return storage.kernels.transposed_linear(x, parts[0], bias)
    wide = x.float()
    y = wide.new_zeros(*x.shape[:-1], matrix.shape[0])
    with _unchecked(x):
        for first, part in enumerate(parts):
            y += storage.kernels.transposed_linear(wide[..., first :: len(parts)], part, None)
    if not parts and 0 not in matrix.shape:
        _add_slabs(y, wide, storage, matrix)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _add_slabs(y: Tensor, x: Tensor, storage: Storage, matrix: Geometry) -> None:
    """For views that no kernel takes. Only a slab of the weight is dense at a time."""
    report_fallback("a product", storage.format.name, matrix.shape)
    by_outputs = matrix.strides[0] > matrix.strides[1]
    geometry = matrix if by_outputs else matrix.transposed()
    rows, columns = geometry.shape
    step = max(1, _SLAB_VALUES // max(columns, geometry.strides[0]))
    for first in range(0, rows, step):
        part = geometry.narrowed(first, min(step, rows - first))
        slab = storage.stored_values("linear", part, torch.float32)
        if by_outputs:
            y[..., first : first + step] += _dense_linear(x, slab)
        else:
            y += _dense_linear(x[..., first : first + step], slab.t())


def _linear_with_additions(
    x: Tensor, storage: Storage, additions: Additions, matrix: Geometry, bias: Tensor | None
) -> Tensor:
    delta = additions.delta_at(matrix)
    adapters = additions.adapters and _adapters_of(additions.adapters, matrix)
    scale = additions.input_scale
    if not additions.has_changes:
        return _base_linear(x, storage, matrix, bias)
    if adapters is not None and delta is None:
        along = None if scale is None else input_scales.of_columns(scale, matrix)
        weight = _rectangle_of(storage, matrix)
        if weight is not None and (scale is None or along is not None):
            return _kernel_linear(x, storage, weight, bias, along, adapters)
        rectangles = row_sets(matrix, storage.columns, True)
        if len(rectangles) == 1 and additions.input_channels is None:
            weight = storage.operand("linear").slice(*rectangles[0])
            factors = adapters.transposed()[:3]
            return storage.kernels.transposed_low_rank_linear(x, weight, bias, *factors)
    wide = x.float()
    y = product = _base_linear(wide, storage, matrix, bias)
    if delta is not None:
        y = y + (_dense_linear(x, delta) if delta.dtype == x.dtype else _dense_linear(wide, delta))
    if adapters is not None:
        y = y + _dense_linear(_dense_linear(wide, adapters.down) * adapters.gains, adapters.up)
    elif additions.adapters is not None:
        report_fallback("a product", storage.format.name, matrix.shape)
        y = y + _dense_linear(wide, additions.adapters.values(matrix))
    if (rows := _cancelled_rows(product, y)) is not None:
        with precision("exact"):
            y[rows] = _linear_with_additions(x[rows], storage, additions, matrix, bias).float()
    return y.to(x.dtype)


def _base_linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    """Without the delta and adapters."""
    if (scale := storage.input_scale) is None:
        return _stored_linear(x, storage, matrix, bias)
    return _scaled_linear(x, storage, scale, matrix, bias)


def _dense_linear(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` in x's dtype. PyTorch's order of summation changes with the number of rows."""
    matrix, count = matrix.to(x.dtype), prod(x.shape[:-1])
    if not x.is_cpu or not 0 < count <= _MOST_INDEPENDENT_ROWS or not matrix.numel():
        return x @ matrix.t()
    # The order may depend on a row's address too. A slab stays in the cache for the next row.
    rows = [row.clone(memory_format=torch.contiguous_format) for row in x.reshape(count, -1)]
    height = max(1, _SLAB_VALUES // matrix.shape[1]) if matrix.stride(1) == 1 else len(matrix)
    parts = [torch.stack([slab.mv(row) for row in rows]) for slab in matrix.split(height)]
    return torch.cat(parts, 1).view(*x.shape[:-1], len(matrix))


def _unchecked(x: Tensor) -> AbstractContextManager[None]:
    """For a kernel whose result is yet to be divided, cut or summed, which its check cannot see."""
    return precision("exact") if x.is_cpu else nullcontext()


def _cancelled_rows(product: Tensor, total: Tensor) -> Tensor | None:
    """A mask of the rows that must run again in `exact`, or None if none must.

    The kernels have checked their rounding against the product, not against a smaller sum.
    """
    if not total.is_cpu or current_precision() is not Precision.fast:
        return None
    # Squares may leave float32's range.
    before, after = (it.norm(dim=-1, dtype=torch.float64) for it in (product, total))
    rows: Tensor = after < _LEAST_SHARE_LEFT * before
    return rows if rows.any() else None


def _adapters_of(adapters: Adapters, matrix: Geometry) -> Adapters | None:
    """The factors of the view itself, if it is a rectangle or the transpose of one."""
    if (rectangle := matrix.rectangle(adapters.row_length)) is not None:
        return adapters.within(rectangle)
    if (rectangle := matrix.transposed().rectangle(adapters.row_length)) is not None:
        return adapters.within(rectangle).transposed()
    return None
