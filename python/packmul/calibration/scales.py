"""Chooses one scale for each input channel of weights that share their inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from packmul import quantize
from packmul.calibration.methods import Method
from packmul.calibration.statistics import Statistics

_AWQ_EXPONENTS = [step / 20 for step in range(1, 20)]
_AWQ_PATIENCE = 4
_SAMPLE_ROWS = 256
# Scaled weights must stay well inside the range of the formats' float16 block scales.
_WIDEST_RATIO = 32.0


def choose_scale(
    weights: Sequence[tuple[Tensor, str]], statistics: Statistics, method: Method
) -> Tensor | None:
    """For matrices and their formats. None if the method has no scale, or none would help."""
    if method.scaling is None or not weights or not statistics.peaks.any():
        return None
    if method.scaling == "awq":
        return _awq(weights, statistics.pooled())
    columns = [matrix.abs().flatten(0, -2).amax(0).float().cpu() for matrix, _ in weights]
    weight_peaks = torch.stack(columns).amax(0).clamp_min(1e-5)
    return _centred((_revived(statistics.peaks) / weight_peaks).sqrt())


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
