"""Recognizes float values that were packed, fine-tuned and expanded again.

They lie near their format's grid, and what sets them off it has a low rank. Neither is enough
alone: any expanded weight lies on a grid, and many a float weight has a low rank.
"""

from math import sqrt

import torch
from torch import Tensor

from packmul._native import Error, Format
from packmul._storage import tensor_scales
from packmul.devices import cpu

SAMPLE_ROWS = 256

_GLANCE_ROWS = 4
_MOST_BITS = 8.5
_LEAST_GROUP = 16
# Values off the grid have 0.9 to 1 times the error of a shaken copy.
_MOST_ERROR = 0.75
# As a share of the weight. Less is no fine-tune, but may be the trace of some arithmetic.
_LEAST_DELTA = 1e-4
_ABOVE_NOISE = 1.1


def middle_rows(weight: Tensor) -> Tensor:
    """Of a matrix, or of the first in a stack. An embedding's first rows are special tokens'."""
    matrix = weight[(0,) * (weight.ndim - 2)]
    return matrix[max(0, len(matrix) - SAMPLE_ROWS) // 2 :][:SAMPLE_ROWS]


def holds_fine_tune(rows: Tensor, format: Format) -> bool:
    """The rows are in float32, on the CPU."""
    if format.bits > _MOST_BITS or format.is_sparse or min(rows.shape) < _LEAST_GROUP:
        return False
    try:
        if not _is_near_grid(rows[:_GLANCE_ROWS], format):
            return False
        base = rounded(rows, format)
    except Error:  # quantizing the whole weight will name the row
        return False
    delta = _beyond_scales(rows - base, base)
    return bool(delta.norm() > _LEAST_DELTA * rows.norm()) and _has_low_rank(delta)


def rounded(rows: Tensor, format: Format) -> Tensor:
    values, scale = tensor_scales.split_off(rows, format)
    weight = cpu.sparsify(values) if format.is_sparse else cpu.quantize(values, format)
    return cpu.dequantize(weight.scaled(scale), torch.float32)


def _is_near_grid(values: Tensor, format: Format) -> bool:
    generator = torch.Generator("cpu").manual_seed(0)
    shaken = values * torch.empty_like(values).uniform_(0.75, 1.25, generator=generator)
    error, usual = ((it - rounded(it, format)).norm() for it in (values, shaken))
    return bool(error < _MOST_ERROR * usual)


def _beyond_scales(error: Tensor, base: Tensor) -> Tensor:
    """Less what another scale and offset would mend: a quantizer may not find the old ones."""
    error, base = (it.unfold(1, _LEAST_GROUP, _LEAST_GROUP) for it in (error, base))
    error, base = (it - it.mean(2, keepdim=True) for it in (error, base))
    slope = (error * base).sum(2, keepdim=True) / base.square().sum(2, keepdim=True)
    return (error - slope.nan_to_num(0, 0, 0) * base).flatten(1)


def _has_low_rank(delta: Tensor) -> bool:
    """Whether its signs have a singular value well above the largest of random signs."""
    signs = delta.sign().double()
    of_noise = sum(map(sqrt, signs.shape))
    return bool(torch.linalg.eigvalsh(signs @ signs.t())[-1] > (_ABOVE_NOISE * of_noise) ** 2)
