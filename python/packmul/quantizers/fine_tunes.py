"""Keeps a fine-tune when the weight that it changed is quantized again.

The base lies on its format's grid and the delta is a fraction of a step, so rounding to nearest
gives the base back. Stochastic rounding keeps the delta on average, but at 4 or 5 bits its noise
takes much of the gain. So a weight gets more bits where it may, and either way is rounded
stochastically if a trial on some of its rows shows that rounding to nearest is biased.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._native import Error, Format
from packmul._storage.geometry import Geometry
from packmul._storage.near_grid import (
    SAMPLE_ROWS,
    even_importance,
    find_delta,
    middle_rows,
    needs_search,
    rounded,
)
from packmul.quantizers import stochastic
from packmul.tensor import PackedTensor

MORE_BITS = "fine-tuned weights, whose change fewer bits would lose"

_WIDER_FORMATS = tuple(map(Format, ("q5_k", "q5_1", "q6_k", "q8_0", "f16")))
# The error that a format may leave, as a share of the delta. Noise with a tenth of the delta's
# energy costs a tenth of the gain at worst. The widest formats' noise costs little beside any
# fine-tune, since a delta of the same size is aimed at the loss.
_MOST_ERROR = sqrt(0.1)
_MOST_ERRORS = {"q8_0": 10.0, "f16": inf}
_MOST_BIAS = 0.05


class Survival(NamedTuple):
    """What rounding did to a delta. Those of a weight's parts add up."""

    delta_squared: float
    error_squared: float
    error_along_delta: float
    variance_along_delta: float

    @staticmethod
    def of(base: Tensor, wanted: Tensor, result: Tensor) -> Survival:
        delta, error = (wanted - base).double(), (result - wanted).double()
        along = delta * error
        return Survival(*(float(it.sum()) for it in (delta**2, error**2, along, along**2)))

    @property
    def survived(self) -> float:
        return 1 + self.error_along_delta / (self.delta_squared or 1)

    @property
    def error(self) -> float:
        return sqrt(self.error_squared / self.delta_squared) if self.delta_squared else 0.0

    def is_off_by(self, share: float) -> bool:
        """Whether `survived` is further from 1 than this share, beyond what chance explains."""
        chance = 3 * sqrt(self.variance_along_delta)
        return abs(self.error_along_delta) > share * self.delta_squared + chance

    def is_lossy(self, format: str | None) -> bool:
        """With an error above 1, a weight is further from its target than with no delta at all."""
        most_error = _MOST_ERRORS.get(format or "", 1)
        return self.error > most_error or (self.survived < 1 and self.is_off_by(0.1))


class Rounding(NamedTuple):
    format: str
    is_stochastic: bool = False
    is_lost: bool = False
    """Whether rounding to nearest is biased, and the format allows no other."""


@dataclass(frozen=True)
class FineTune:
    """Some rows of a weight in float32, with its delta and without."""

    values: Tensor
    base: Tensor
    base_bits: float
    is_estimate: bool = False
    """Whether the base is a guess, which gives the delta's size and cannot show a bias."""

    @staticmethod
    def carried_by(weight: Tensor) -> FineTune | None:
        """A packed weight's delta and adapters, unless they change nothing."""
        if not has_changes(weight) or not weight.numel():
            return None
        assert isinstance(weight, PackedTensor)
        length = Geometry.contiguous(weight.shape).without_window().shape[-1]
        values, base = (float32(it).reshape(-1, length) for it in (weight, weight.base()))
        changed = (values != base).any(1).nonzero()[:, 0]
        rows = changed[:: max(1, len(changed) // SAMPLE_ROWS)]
        bits = weight._storage.format.bits
        return FineTune(values[rows], base[rows], bits) if len(rows) else None

    @staticmethod
    def merged_into(weight: Tensor, format: str) -> FineTune | None:
        """What is left to see of one in a weight that was packed in this format and expanded."""
        info, rows = Format(format), float32(middle_rows(weight))
        if (delta := find_delta(rows, info)) is None:
            return None
        return FineTune(rows, rows - delta, info.bits, is_estimate=True)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> FineTune:
        return replace(self, values=change(self.values), base=change(self.base))

    def rounding(self, format: str, *, may_grow: bool) -> Rounding:
        """In this format, or with `may_grow` in the smallest from it on that keeps the gain."""
        formats = [asked := Format(format)]
        # Who asks for fewer bits than the base has accepts that loss, with or without a delta.
        if may_grow and asked.bits >= self.base_bits:
            length = self.values.shape[1]
            fitting = (it for it in _WIDER_FORMATS if length % it.block_values == 0)
            formats += [it for it in fitting if it.bits > asked.bits]
        for info in formats:
            try:
                nearest = Survival.of(self.base, self.values, rounded(self.values, info))
            except Error:  # quantizing the whole weight will name the row
                return Rounding(format)
            if nearest.error <= _MOST_ERRORS.get(info.name, _MOST_ERROR):
                break
        is_biased = self.is_estimate or nearest.is_off_by(_MOST_BIAS)
        can_redraw = stochastic.can_redraw(info)
        return Rounding(info.name, is_biased and can_redraw, is_biased and not can_redraw)


def search_for_old_scales(weight: Tensor, format: str) -> Tensor | None:
    """The importance with which an expanded weight gets its scales back, if it needs one."""
    rows = float32(middle_rows(weight))
    return even_importance(rows.shape[1]) if needs_search(rows, Format(format)) else None


def has_changes(weight: Tensor) -> bool:
    additions = weight._storage.additions if isinstance(weight, PackedTensor) else None
    return additions is not None and additions.has_changes


def keeping_changes(weight: Tensor, packed: PackedTensor) -> PackedTensor:
    """`packed` is the weight rounded to nearest. It is rounded again if that lost a delta."""
    if (tune := FineTune.carried_by(weight)) is None:
        return packed
    assert isinstance(weight, PackedTensor)
    if (scale := packed._storage.input_scale) is not None:
        tune = tune.mapped(scale.cpu().mul)
    if not tune.rounding(packed._storage.format.name, may_grow=False).is_stochastic:
        return packed
    return stochastic.redrawn(packed, weight.dequantize(torch.float32))


def float32(values: Tensor) -> Tensor:
    """On the CPU, which can sum them in float64."""
    if isinstance(values, PackedTensor):
        values = values.dequantize(torch.float32)
    return values.detach().to("cpu", torch.float32)
