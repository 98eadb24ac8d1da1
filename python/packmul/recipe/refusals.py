"""Refuses the formats that would destroy a model, which `pure` and `layer_formats` allow."""

from __future__ import annotations

from typing import TYPE_CHECKING

import packmul
from packmul import Error, format_info
from packmul.recipe.mixtures import Mixture

if TYPE_CHECKING:
    from torch import Tensor

_NEED_STATISTICS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "int2")
_FEW_LEVELS = ("q1_0", "tq1_0", "tq2_0", "q2_0")
# Weights that were trained to the levels lose only what their scale's float16 does.
_MOST_ERROR_ON_LEVELS = 0.02
_WAY_OUT = "take q3_k or more, or insist with pure=True (--pure)"


def needs_statistics(mixture: Mixture, format: str) -> bool:
    """A mixture of more bits may give such a format to the few matrices that bear it."""
    return all(format_info(it).base_name in _NEED_STATISTICS for it in (mixture.format, format))


def check_statistics(mixture: Mixture, format: str) -> None:
    if needs_statistics(mixture, format) and not mixture.has_statistics:
        raise Error(
            f"{mixture.name} would destroy a model without calibration; give quantize_model "
            f"calibration= or convert --calibration, {_WAY_OUT}"
        )


def check_coverage(mixture: Mixture, lacking: list[str], count: int) -> None:
    """Of `count` matrices that need an importance, a few may lack it, as layers that never ran."""
    if 2 * len(lacking) > count:
        raise Error(
            f"{mixture.name} would destroy a model without calibration, and {len(lacking)} of "
            f"{count} matrices have no importance, such as {lacking[0]}; measure theirs, {_WAY_OUT}"
        )


def has_few_levels(format: str) -> bool:
    return format in _FEW_LEVELS


def check_levels(format: str, rows: Tensor) -> None:
    """`rows` are a sample of a matrix, in float32."""
    error, size = (packmul.quantize(rows, format).dequantize() - rows).norm(), rows.norm()
    if error > _MOST_ERROR_ON_LEVELS * size:
        raise Error(
            f"{format} is for models that were trained to its few levels, and would change these "
            f"weights by {float(error / size):.0%}; {_WAY_OUT}"
        )
