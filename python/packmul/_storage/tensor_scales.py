"""The scale of a whole nvfp4 tensor, which brings its groups' scales into E4M3's range."""

import math

import torch
from torch import Tensor

from packmul._native import CodeType, Format, Weight, code_facts
from packmul.devices import cpu

FORMAT = "nvfp4"

NVFP4_LARGEST = code_facts(CodeType.e4m3)[-1] * code_facts(CodeType.e2m1)[-1]
# In a row that peaks lower, the groups' subnormal scales add over a fifth to the error. Weights of
# the usual size take no scale, since it is not in their blocks.
_LEAST_ROW_PEAK = 2**-5
# The largest value goes below 2^9, which leaves room for calibration to scale channels.
_PEAK_EXPONENT = 9
_LEAST_EXPONENT = -100


def row_peaks(matrix: Tensor) -> Tensor:
    return torch.maximum(matrix.amax(-1), -matrix.amin(-1)).float()


def scale_for_peaks(peaks: Tensor) -> float:
    """A power of two, so that dividing by it rounds nothing; 1 where ggml's blocks suffice."""
    if not peaks.isfinite().all():
        return 1.0  # the quantizer names the value
    largest = float(peaks.max())
    scale = 2.0 ** max(math.frexp(largest)[1] - _PEAK_EXPONENT, _LEAST_EXPONENT)
    has_small_rows = bool(((peaks > 0) & (peaks < _LEAST_ROW_PEAK)).any())
    return scale if largest > NVFP4_LARGEST or (has_small_rows and scale < 1) else 1.0


def split_off(matrix: Tensor, format: Format) -> tuple[Tensor, float]:
    """The values to quantize, and the scale that the result takes."""
    if format.name != FORMAT or not matrix.numel():
        return matrix, 1.0
    scale = scale_for_peaks(row_peaks(matrix))
    return (matrix if scale == 1 else matrix.float() / scale), scale


def quantized(matrix: Tensor, format: Format, importance: Tensor | None = None) -> Weight:
    """With that scale. A sparse format's values come in int8 if too few are zero."""
    values, scale = split_off(matrix, format)
    weight = cpu.sparsify(values) if format.is_sparse else cpu.quantize(values, format, importance)
    return weight.scaled(scale)
