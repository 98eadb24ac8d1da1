"""Products and lookups of plain tensors with any view of a storage that has values."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packmul._base.fallbacks import report_fallback
from packmul._base.precision import current_precision, precision
from packmul._native import Error, Precision, Weight
from packmul._storage.geometry import Geometry
from packmul._storage.picks import picks_of, unpicked
from packmul._storage.storage import Storage
from packmul.devices import cpu
from packmul.devices.device_kernels import DeviceKernels
from packmul.devices.weight import DeviceWeight

_SLAB_VALUES = 1 << 19
# In a call of up to this many rows, each gets the bits that it would get alone.
_MOST_INDEPENDENT_ROWS = 16
# The kernels leave so much room under the error contract's bounds.
_LEAST_SHARE_LEFT = 0.98


def linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias` in x's dtype, for x of any rank and a bias with a value an output."""
    parts, is_transposed = storage.operands("linear", matrix)
    if len(parts) == 1:
        return storage.kernels.linear(x, parts[0], bias, is_transposed)
    if not is_transposed:
        return storage.kernels.interleaved_linear(x, parts, bias)
    wide = x.float()
    y = wide.new_zeros(*x.shape[:-1], matrix.shape[0])
    # The check of one part cannot see what the sum cancels.
    with precision("exact") if x.is_cpu else nullcontext():
        for first, part in enumerate(parts):
            y += storage.kernels.linear(wide[..., first :: len(parts)], part, None, True)
    if not parts and 0 not in matrix.shape:
        _add_slabs(y, wide, storage, matrix)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def batched_linear(x: Tensor, storage: Storage, batch: Geometry) -> Tensor:
    """`x[i] @ batch[i].T`. Inputs that meet the same matrix share one pass over it."""
    if (picked := picks_of(storage, batch)) is None:
        stack, experts = batch, [i if batch.strides[0] else 0 for i in range(batch.shape[0])]
    else:
        storage, stack, picks, is_transposed = picked
        if not x.is_cpu and (rectangle := stack.rectangle(storage.columns)) is not None:
            kernels, weight = storage.kernels, storage.operand("bmm").slice(*rectangle)
            assert isinstance(kernels, DeviceKernels)
            assert isinstance(weight, DeviceWeight)
            y = kernels.picked_linear(x, weight, stack.shape[1], picks, is_transposed)
            if y is not None:
                return y
        stack, experts = stack.swapped() if is_transposed else stack, picks.tolist()
    if (operand := cpu_stack(storage, stack)) is not None:
        of_rows = np.array(experts, np.int64).repeat(x.shape[1])
        y = cpu.grouped_linear(x.flatten(0, 1), of_rows, *operand)
        return y.view(*x.shape[:2], batch.shape[1])
    places: dict[int, list[int]] = defaultdict(list)
    for place, expert in enumerate(experts):
        places[expert].append(place)
    if len(places) == 1:
        return linear(x, storage, stack.selected(experts[0]), None)
    y = x.new_empty(*x.shape[:2], batch.shape[1])
    for expert, some in places.items():
        index = some[0] if len(some) == 1 else torch.tensor(some, device=x.device)
        y[index] = linear(x[index], storage, stack.selected(expert), None)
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
    if (operand := cpu_stack(storage, stack)) is not None:
        experts = np.arange(len(ends) + 1)
        experts[-1] = -1
        return cpu.grouped_linear(x, experts.repeat(np.diff(bounds)), *operand)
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
    if len(table.shape) == 2:
        parts, is_transposed = storage.operands(operation, table)
        if len(parts) == 1 and not is_transposed:
            return storage.kernels.dequantize_rows(parts[0], indices, dtype)
    wanted, places = indices.unique(return_inverse=True)
    rows = indices.new_empty((len(wanted), *table.shape[1:]), dtype=dtype)
    for place, index in enumerate(wanted.tolist()):
        if not 0 <= index < table.shape[0]:
            raise Error(
                f"{operation}: index {index} is out of range for a weight of {table.shape[0]} rows."
            )
        rows[place] = storage.values(operation, table.selected(index), dtype)
    return torch.embedding(rows.flatten(1), places).view(*indices.shape, *table.shape[1:])


def cpu_stack(storage: Storage, stack: Geometry) -> tuple[Weight, bool] | None:
    """What the grouped kernel takes, and whether it is transposed, if one matrix holds all."""
    is_transposed = stack.is_transposed()
    (count, rows, columns), strides, offset = stack.swapped() if is_transposed else stack
    if storage.kernels is not cpu or 0 in (count, rows, strides[1]) or strides[0] % strides[1]:
        return None
    step = strides[0] // strides[1] if count > 1 else 0
    matrix = Geometry(((count - 1) * step + rows, columns), strides[1:], offset)
    parts, runs_across = storage.operands("grouped_mm", matrix)
    if len(parts) != 1 or runs_across:
        return None
    return parts[0].stacked(count, rows, step), is_transposed


def _add_slabs(y: Tensor, x: Tensor, storage: Storage, matrix: Geometry) -> None:
    """For views that no kernel takes. Only a slab of the weight is dense at a time."""
    report_fallback("a product", storage.format.name, matrix.shape)
    by_outputs = matrix.strides[0] > matrix.strides[1]
    geometry = matrix if by_outputs else matrix.transposed()
    rows, columns = geometry.shape
    step = max(1, _SLAB_VALUES // max(columns, geometry.strides[0]))
    for first in range(0, rows, step):
        part = geometry.narrowed(first, min(step, rows - first))
        slab = storage.values("linear", part, torch.float32)
        if by_outputs:
            y[..., first : first + step] += _dense_linear(x, slab)
        else:
            y += _dense_linear(x[..., first : first + step], slab.t())


def _dense_linear(x: Tensor, slab: Tensor) -> Tensor:
    """PyTorch's order of summation changes with the number of rows, and with a row's address."""
    if not x.is_cpu or not 0 < x.shape[:-1].numel() <= _MOST_INDEPENDENT_ROWS:
        return x @ slab.t()
    rows = [row.clone(memory_format=torch.contiguous_format) for row in x.reshape(-1, x.shape[-1])]
    return torch.stack([slab.mv(row) for row in rows]).view(*x.shape[:-1], len(slab))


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
