"""Spends a size budget where it takes most error out of the model's output."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from numbers import Real

from packmul import Error, format_info
from packmul._base.formats import is_codebook
from packmul._native import Format
from packmul.calibration.methods import Method

_LONG_BLOCKS = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k"),
    *("iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"),
)
_SHORT_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
# For short blocks under a budget that is less than any of ggml's take. GGUF cannot hold these.
_GROUPED = ("int2_g64", "int2_g32", "int3", "int3_g64", "int3_g32", "int4", "int4_g64")
# From here up, error feedback gains more than a codebook, which cannot take it.
_LEAST_BITS_WITHOUT_CODEBOOKS = 3


def checked_bits(bits: object) -> float:
    if not isinstance(bits, Real) or isinstance(bits, bool) or not 0 < float(bits) < math.inf:
        raise Error(f"bits must be a positive number, such as 3.5, not {bits!r}")
    return float(bits)


class Budget:
    """Checks on creation that it can be met, which takes no calibration."""

    def __init__(
        self,
        bits: float,
        method: Method,
        shapes: Mapping[str, Sequence[int]],
        other_values: int,
        other_bytes: float,
        *,
        for_gguf: bool,
    ) -> None:
        """`shapes` are of the weights whose format is open. The others count towards the mean."""
        values = other_values + sum(math.prod(shape) for shape in shapes.values())
        self._shares = {name: bits * math.prod(shape) / 8 for name, shape in shapes.items()}
        self._spare = bits * values / 8 - other_bytes
        grouped = not for_gguf and bits < format_info(_SHORT_BLOCKS[0]).bits
        self._sizes = {name: _sizes(shape, grouped=grouped) for name, shape in shapes.items()}
        if (least := _least(self._sizes)) > self._spare:
            needed = math.ceil(800 * (least + other_bytes) / values) / 100
            message = f"bits={bits:g} is too few: this model takes at least {needed:g}"
            if for_gguf and not all(map(_fits_long_blocks, shapes.values())):
                message += (
                    " in a GGUF, which has no small formats for rows that 256 does not divide. "
                    "quantize_model(bits=) has some, and safetensors holds them"
                )
            raise Error(message)
        scalar = {
            name: {
                format: size for format, size in sizes.items() if not is_codebook(Format(format))
            }
            for name, sizes in self._sizes.items()
        }
        has_room = bits >= _LEAST_BITS_WITHOUT_CODEBOOKS and _least(scalar) <= self._spare
        if method.feeds_back and has_room:
            self._sizes = scalar

    @property
    def names(self) -> list[str]:
        return list(self._sizes)

    def candidates(self, name: str) -> list[str]:
        return list(self._sizes[name])

    def spend(self, effects: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
        """From the smallest formats, takes the step that gains most for a byte while one fits."""
        chosen = {
            name: min((size, effects[name][format], format) for format, size in sizes.items())[2]
            for name, sizes in self._sizes.items()
        }
        spare = self._spare - _least(self._sizes)
        # Of a weight that calibration never reached nothing is known, so it gets the mean.
        for name in (name for name in chosen if not any(effects[name].values())):
            for format, size in self._sizes[name].items():
                cost = size - self._sizes[name][chosen[name]]
                if size <= self._shares[name] and 0 < cost <= spare:
                    chosen[name], spare = format, spare - cost
        steps: list[tuple[float, float, str, str, str]] = []

        def offer(name: str) -> None:
            old, sizes = chosen[name], self._sizes[name]
            for new, size in sizes.items():
                cost, gain = size - sizes[old], effects[name][old] - effects[name][new]
                if cost > 0 and gain >= 0:
                    heapq.heappush(steps, (-gain / cost, cost, name, old, new))

        for name in chosen:
            offer(name)
        while steps:
            _, cost, name, old, new = heapq.heappop(steps)
            if chosen[name] == old and cost <= spare:
                chosen[name], spare = new, spare - cost
                offer(name)
        return chosen


def has_candidates(row_length: int) -> bool:
    return row_length % format_info(_SHORT_BLOCKS[0]).block_values == 0


def packed_bytes(shape: Sequence[int], format: str) -> float:
    info = format_info(format)
    if info.is_grouped:
        return math.prod(shape[:-1]) * info.row_bytes(shape[-1])
    return math.prod(shape) * info.bits / 8


def _fits_long_blocks(shape: Sequence[int]) -> bool:
    return shape[-1] % format_info(_LONG_BLOCKS[0]).block_values == 0


def _sizes(shape: Sequence[int], *, grouped: bool) -> dict[str, float]:
    short = (*_GROUPED, *_SHORT_BLOCKS) if grouped else _SHORT_BLOCKS
    formats = _LONG_BLOCKS if _fits_long_blocks(shape) else short
    return {format: packed_bytes(shape, format) for format in formats}


def _least(sizes: Mapping[str, Mapping[str, float]]) -> float:
    return sum(min(options.values()) for options in sizes.values())
