"""Recognizes float values that were packed, fine-tuned and expanded again.

They lie near their format's grid, and what sets them off it has a low rank, or has split values
that a grid makes equal. Lying near is not enough, since any expanded weight does.
"""

from itertools import pairwise
from math import sqrt

import torch
from torch import Tensor

from packmul._native import Error, Format
from packmul._storage import tensor_scales
from packmul.devices import cpu

SAMPLE_ROWS = 256

_GLANCE_VALUES = 4096
_MOST_BITS = 8.5
_LEAST_GROUP = 16
# Values off the grid have the error of a shaken copy. Real models' weights have 0.969 or more.
_MOST_ERROR = 0.968
_CHANCE = 2.5
# As a share of the weight. Less is no fine-tune, but may be the trace of some arithmetic.
_LEAST_DELTA = 1e-4
_LEAST_GAP = _LEAST_DELTA / 2
# As a share of a step. Baking splits ties by a step of q8_0, which is about a third of q6_k's.
_MOST_GAP = 0.4
_LEAST_SPLIT_TIES = 0.002
# What a fixed rule adds to values that bfloat16 has rounded, at most.
_HALF_FLOAT_ERROR = 0.003
_ABOVE_NOISE = 1.1
_MOST_OVER_MEDIAN = 3


def middle_rows(weight: Tensor) -> Tensor:
    """Of a matrix, or of the first in a stack. An embedding's first rows are special tokens'."""
    matrix = weight[(0,) * (weight.ndim - 2)]
    return matrix[max(0, len(matrix) - SAMPLE_ROWS) // 2 :][:SAMPLE_ROWS]


def find_delta(rows: Tensor, format: Format) -> Tensor | None:
    """An estimate of the fine-tune in these rows, if any. They are in float32, on the CPU."""
    if (base := _nearby_grid(rows, format)) is None:
        return None
    delta = _beyond_scales(rows - base, base)
    if delta.norm() <= _LEAST_DELTA * rows.norm():
        return None
    if not (_has_split_ties(rows, format) or _has_low_rank(delta)):
        return None
    # Where the search has missed the old scales, a group has a far larger error.
    most = _MOST_OVER_MEDIAN * delta[delta != 0].abs().median()
    return delta.clamp(-most, most)


def needs_search(rows: Tensor, format: Format) -> bool:
    """Whether they have scales that the format's fixed rule would miss, as calibration gives."""
    if (base := _nearby_grid(rows, format)) is None:
        return False
    by_rule, by_search = ((it - rows).norm() for it in (rounded(rows, format), base))
    return bool(by_rule > max(1.5 * by_search, by_search + _HALF_FLOAT_ERROR * rows.norm()))


def even_importance(columns: int) -> Tensor:
    """Makes a quantizer search for the scales of least error."""
    return torch.ones(columns, dtype=torch.float32, device="cpu")


def rounded(rows: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    return cpu.dequantize(tensor_scales.quantized(rows, format, importance), torch.float32)


def _nearby_grid(rows: Tensor, format: Format) -> Tensor | None:
    """The format's nearest values, if they are nearer than chance would have them."""
    if format.bits > _MOST_BITS or format.is_sparse or min(rows.shape) < _LEAST_GROUP:
        return None
    importance = even_importance(rows.shape[1])[None]
    try:
        is_near = _is_near_grid(rows, format, importance)
        return rounded(rows, format, importance) if is_near else None
    except Error:  # quantizing the whole weight will name the row
        return None


def _is_near_grid(rows: Tensor, format: Format, importance: Tensor) -> bool:
    """Few values rule most weights out. It takes all to tell a faint grid from chance."""
    count = -(-_GLANCE_VALUES // rows.shape[1])
    while True:
        values = rows[:count]
        both = values, _shaken(values)
        error, usual = ((it - rounded(it, format, importance)).norm() for it in both)
        chance = _CHANCE / sqrt(values.numel())
        if count >= len(rows):
            return bool(error < (_MOST_ERROR - chance) * usual)
        if not error < (_MOST_ERROR + chance / 2) * usual:
            return False
        count *= 8


def _shaken(values: Tensor) -> Tensor:
    """Off any grid, but with each group's extremes, so that it gets the same scales."""
    shaken = values.clone(memory_format=torch.contiguous_format)
    groups = shaken.unfold(1, _LEAST_GROUP, _LEAST_GROUP)
    low, high = groups.aminmax(dim=2, keepdim=True)
    generator = torch.Generator("cpu").manual_seed(0)
    moved = groups * groups.new_empty(groups.shape).uniform_(0.75, 1.25, generator=generator)
    moved = moved.where((low < moved) & (moved < high), 2 * groups - moved).clamp(low, high)
    groups.copy_(moved.where((low < groups) & (groups < high), groups))
    return shaken


def _beyond_scales(error: Tensor, base: Tensor) -> Tensor:
    """Less what another scale and offset would mend: a quantizer may not find the old ones."""
    length = error.shape[1]
    error, base = (it.unfold(1, _LEAST_GROUP, _LEAST_GROUP) for it in (error, base))
    error, base = (it - it.mean(2, keepdim=True) for it in (error, base))
    slope = (error * base).sum(2, keepdim=True) / base.square().sum(2, keepdim=True)
    rest = (error - slope.nan_to_num(0, 0, 0) * base).flatten(1)
    return torch.constant_pad_nd(rest, (0, length % _LEAST_GROUP))


def _has_split_ties(rows: Tensor, format: Format) -> bool:
    """A group's values are equal or a step apart, whatever scales it had and whatever its dtype."""
    levels = sorted(set(format.levels))
    if not levels:
        return False
    ordered = rows.unfold(1, _LEAST_GROUP, _LEAST_GROUP).sort().values
    gaps, extent = ordered.diff(), ordered[..., -1:] - ordered[..., :1]
    least_step = extent * min(b - a for a, b in pairwise(levels)) / (levels[-1] - levels[0])
    if levels[0] == -levels[-1]:  # no offset, and a small float's steps grow with its values
        share = min(1 - a / b for a, b in pairwise(levels) if b > 0)
        least_step = least_step.maximum(share * ordered[..., 1:].abs())
    is_split = (gaps > _LEAST_GAP * extent) & (gaps < _MOST_GAP * least_step)
    return bool(is_split.float().mean() > _LEAST_SPLIT_TIES)


def _has_low_rank(delta: Tensor) -> bool:
    """Whether its signs have a singular value well above the largest of random signs."""
    signs = delta.sign().double()
    of_noise = sum(map(sqrt, signs.shape))
    return bool(torch.linalg.eigvalsh(signs @ signs.t())[-1] > (_ABOVE_NOISE * of_noise) ** 2)
