"""Packs one weight with what calibration found."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul import PackedTensor, format_info, quantize
from packmul.calibration.methods import Method, takes_clipping, takes_feedback
from packmul.calibration.statistics import Statistics

_CLIP_RATIOS = [1 - step / 20 for step in range(1, 10)]
# The search ends with the first ratio that is best for a smaller share of the blocks.
_WORTHWHILE_SHARE = 0.02
_CLIP_SLAB_VALUES = 1 << 22


def calibrated(
    matrix: Tensor,
    format: str,
    statistics: Statistics,
    method: Method,
    scale: Tensor | None = None,
    *,
    is_table: bool = False,
) -> PackedTensor:
    """`scale` rides on the result. `is_table` says that the model also looks rows up in it."""
    if is_table:
        statistics = statistics.with_lookups()
    if method.feeds_back and takes_feedback(format):
        return quantize(matrix, format, hessian=statistics.hessian, input_scale=scale)
    if method.clips and takes_clipping(format) and not is_table:
        factors = torch.ones(matrix.shape[-1]) if scale is None else scale
        clipped = _clipped(matrix.float().cpu() * factors, format, statistics.divided(factors))
        matrix = clipped.div_(factors).to(matrix)
    return quantize(matrix, format, importance=statistics.importance, input_scale=scale)


def _clipped(matrix: Tensor, format: str, statistics: Statistics) -> Tensor:
    if matrix.dim() == 3:
        parts = [_clipped(one, format, statistics.of_expert(i)) for i, one in enumerate(matrix)]
        return torch.stack(parts)
    slabs = matrix.split(max(1, _CLIP_SLAB_VALUES // matrix.shape[1]))
    return torch.cat([_clipped_rows(rows, format, statistics) for rows in slabs])


def _clipped_rows(rows: Tensor, format: str, statistics: Statistics) -> Tensor:
    """Each block cut off at the bound that leaves the least error in its part of the output."""
    info, hessian, length = format_info(format), statistics.hessian, rows.shape[1]
    assert hessian is not None
    size = length if info.has_row_scales else info.block_values
    if info.is_grouped:
        size = min(length, info.group_values)
    within = [hessian[i : i + size, i : i + size] for i in range(0, length, size)]
    block_hessians = torch.stack([pad(part, (0, size - len(part)) * 2) for part in within])

    def blocks(values: Tensor) -> Tensor:
        return pad(values, (0, -length % size)).reshape(len(values), -1, size)

    def joined(values: Tensor) -> Tensor:
        return values.flatten(1)[:, :length]

    def attempt(values: Tensor) -> tuple[Tensor, Tensor]:
        packed = quantize(joined(values), format, importance=statistics.importance)
        change = blocks(packed.dequantize() - rows)
        weighted = torch.einsum("rbi,bij->rbj", change, block_hessians)
        return change, (weighted * change).sum(-1, keepdim=True)

    def row_errors(change: Tensor) -> Tensor:
        return (joined(change) @ hessian * joined(change)).sum(1, keepdim=True)

    best = whole = blocks(rows)
    peaks = whole.abs().amax(-1, keepdim=True)
    best_change, least = attempt(whole)
    unclipped_errors = row_errors(best_change)
    for ratio in _CLIP_RATIOS:
        candidate = whole.clamp(-ratio * peaks, ratio * peaks)
        change, errors = attempt(candidate)
        wins = errors < least
        best, best_change = candidate.where(wins, best), change.where(wins, best_change)
        least = least.minimum(errors)
        if wins.float().mean() < _WORTHWHILE_SHARE:
            break
    # Blocks were judged alone, but their errors add up in the row's output.
    return joined(best).where(row_errors(best_change) < unclipped_errors, rows)
