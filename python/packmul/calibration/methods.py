"""What each `method` does: GPTQ, AWQ with its scales and clipping, and SmoothQuant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul import Error, PackedTensor, format_info, quantize
from packmul.calibration.statistics import Statistics
from packmul.quantizers.grids import has_grids

_AWQ_EXPONENTS = [step / 20 for step in range(1, 20)]
_AWQ_PATIENCE = 4
_SAMPLE_ROWS = 256
# Scaled weights must stay well inside the range of the formats' float16 block scales.
_WIDEST_RATIO = 32.0

_CLIP_RATIOS = [1 - step / 20 for step in range(1, 10)]
# The search ends with the first ratio that is best for a smaller share of the blocks.
_WORTHWHILE_SHARE = 0.02
_CLIP_SLAB_VALUES = 1 << 22


@dataclass(frozen=True)
class Method:
    """Every method rounds by importance; these are the steps that it adds."""

    name: str
    scaling: Literal["awq", "smoothquant"] | None = None
    feeds_back: bool = False

    @staticmethod
    def named(name: str | None) -> Method:
        wanted = "importance" if name is None else str(name).lower()
        for method in _METHODS:
            if sorted(method.name.split("+")) == sorted(wanted.split("+")):
                return method
        choices = ", ".join(method.name for method in _METHODS)
        raise Error(f"there is no calibration method {name!r}; choose from {choices}")

    def needs_hessian(self, format: str) -> bool:
        if self.scaling == "awq":
            return is_rounded(format)
        return self.feeds_back and _takes_feedback(format)

    def scale_for(
        self, weights: Sequence[tuple[Tensor, str]], statistics: Statistics
    ) -> Tensor | None:
        """One for each input channel of matrices, in these formats, that share their inputs."""
        if self.scaling is None or not weights or not statistics.peaks.any():
            return None
        if self.scaling == "awq":
            return _awq(weights, statistics.pooled())
        columns = [matrix.abs().flatten(0, -2).amax(0).float().cpu() for matrix, _ in weights]
        weight_peaks = torch.stack(columns).amax(0).clamp_min(1e-5)
        return _centred((_revived(statistics.peaks) / weight_peaks).sqrt())

    def pack(
        self,
        matrix: Tensor,
        format: str,
        statistics: Statistics,
        scale: Tensor | None,
        *,
        is_table: bool,
    ) -> PackedTensor:
        """`scale` rides on the result. `is_table` says that the model also looks rows up in it."""
        if is_table:
            statistics = statistics.with_lookups()
        # Error feedback would aim at clipped values, and never make up for the clipping.
        if self.feeds_back and _takes_feedback(format):
            return quantize(matrix, format, hessian=statistics.hessian, input_scale=scale)
        if self.scaling == "awq" and _takes_clipping(format) and not is_table:
            factors = torch.ones(matrix.shape[-1]) if scale is None else scale
            clipped = _clipped(matrix.float().cpu() * factors, format, statistics.divided(factors))
            matrix = clipped.div_(factors).to(matrix)
        return quantize(matrix, format, importance=statistics.importance, input_scale=scale)


_METHODS = (
    Method("importance"),
    Method("gptq", feeds_back=True),
    Method("awq", "awq"),
    Method("awq+gptq", "awq", feeds_back=True),
    Method("smoothquant", "smoothquant"),
)


def is_rounded(format: str) -> bool:
    """Whether it is a dense format of codes, whose error a scale can move between channels."""
    info = format_info(format)
    return info.bits < 16 and not info.is_sparse


def _takes_feedback(format: str) -> bool:
    return has_grids(format_info(format))


def _takes_clipping(format: str) -> bool:
    """Where rows share a scale, clipping one of them would not make its steps finer."""
    return _takes_feedback(format) and format_info(format).scaling not in ("tensor", "block")


def _awq(weights: Sequence[tuple[Tensor, str]], statistics: Statistics) -> Tensor | None:
    """The power of the activations' sizes that leaves the least error in the layers' outputs."""
    hessian = statistics.hessian
    assert hessian is not None
    samples = [(*_sample(matrix), format) for matrix, format in weights]

    def error(scale: Tensor | None) -> float:
        total = 0.0
        for rows, stands_for, format in samples:
            packed = quantize(rows, format, importance=statistics.importance, input_scale=scale)
            change = packed.dequantize() - rows
            total += stands_for * float((change @ hessian * change).sum())
        return total

    magnitudes = _revived(statistics.magnitudes)
    best, least, misses = None, error(None), 0
    for exponent in _AWQ_EXPONENTS:
        scale = _centred(magnitudes**exponent)
        if (found := error(scale)) < least:
            best, least, misses = scale, found, 0
        elif (misses := misses + 1) == _AWQ_PATIENCE:
            break
    return best


def _sample(matrix: Tensor) -> tuple[Tensor, float]:
    """Some of the rows, and how many each stands for."""
    count = matrix.shape[:-1].numel()
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_SAMPLE_ROWS]
    rows = matrix[torch.unravel_index(chosen, matrix.shape[:-1])]
    return rows.float().cpu(), count / len(chosen)


def _revived(sizes: Tensor) -> Tensor:
    """A channel that was dead on this data may not be on other data, so it counts as typical."""
    return sizes.where(sizes > 0, sizes[sizes > 0].median())


def _centred(scale: Tensor) -> Tensor:
    return (scale / scale.median()).clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)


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
