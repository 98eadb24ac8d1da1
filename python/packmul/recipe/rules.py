"""Which matrices get more bits than the format that was named, and which stay in float.

docs/formats.md has the measurements behind each rule.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from packmul import format_info
from packmul._base.formats import has_own_rows
from packmul.recipe.mixtures import Mixture
from packmul.recipe.places import Matrix, Place

_EIGHT_BITS = "q8_0"
_HALF = "bf16"
_BYTE_FORMATS = ("int8", "sparse_int8", "mxint8")
# With fewer inputs or outputs than this, a layer is narrow.
_LEAST_WIDTH = 256
# A narrow layer of up to this many values is also small.
_MOST_SMALL_VALUES = 1 << 20
# A small convolution that is at least this wide is quicker in 16 bits than in float32.
_LEAST_HALF_WIDTH = 64
# A first layer with more values than this has so many inputs that 8 bits' errors average out.
_MOST_FIRST_VALUES = 1 << 22
# Up to this width, a transformer of sound or pictures is narrow.
_MOST_NARROW_BLOCKS = 512
# Tiles are padded to this many rows, so packing fewer saves little.
_TILE_ROWS = 16

# For rows that blocks of 256 do not divide: the sizes that llama-quantize falls back to. Where it
# takes q4_0 for a K-quant, iq4_nl has less error in the same bytes.
_FALLBACKS = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), "iq4_nl"),
    **dict.fromkeys(("q2_k", "q3_k", "iq4_xs", "nvfp4"), "iq4_nl"),
    **dict.fromkeys(("q1_0", "tq1_0", "tq2_0", "q2_0"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}


@dataclass(frozen=True)
class Choice:
    format: str | None
    """None for a matrix that is to stay as it is."""
    reason: str | None = None
    """Why it stays, or why it gets more bits than the format that was named."""


def choose(mixture: Mixture, matrix: Matrix, place: Place) -> Choice:
    """Before any fallback for rows that do not fit."""
    bits = format_info(mixture.format).bits
    if mixture.is_pure or bits >= 16:
        return Choice(mixture.format)
    if reason := _reason_for_float(matrix, place):
        return Choice(None, reason)
    if matrix.is_convolution and _is_small(matrix, place):
        format, reason = _HALF, "small convolutions"
    elif matrix.is_convolution:
        format, reason = _at_least_eight_bits(mixture.format), "convolutions"
    elif place.reads_features:
        format, reason = _at_least_eight_bits(mixture.format), "large first layers"
    elif _is_narrow(matrix, place) or _is_in_narrow_transformer(place):
        format, reason = _at_least_eight_bits(mixture.format), "narrow layers"
    elif place.role in ("head", "classifier"):
        format, reason = _head_format(mixture, matrix), "the head or embedding"
    else:
        format, reason = mixture.format_at(place), f"the layers that {mixture.name} favours"
    return Choice(format, reason if format_info(format).bits > bits else None)


def fitting_format(format: str, row_length: int) -> str:
    """The format itself if its blocks divide the rows, and otherwise one with no fewer bits."""
    candidates = (format, _FALLBACKS.get(format, format), "f16")
    return next(it for it in candidates if row_length % format_info(it).block_values == 0)


def _reason_for_float(matrix: Matrix, place: Place) -> str | None:
    if matrix.is_position_table:
        return "a table of positions or token types"
    if matrix.is_router:
        return "a router, whose small errors pick another expert"
    if matrix.is_lora_factor:
        return "a LoRA's factor"
    if place.is_outer:
        return "an input or output layer"
    # A convolution runs at each pixel, so its speed counts however small it is.
    is_worth_half = matrix.is_convolution and min(matrix.shape) >= _LEAST_HALF_WIDTH
    # Raw features may differ in size by thousands, which even 8 bits cannot follow.
    if _is_small(matrix, place) and not is_worth_half:
        return "a small layer, which pure or layer_formats would pack"
    if place.reads_features and prod(matrix.shape) <= _MOST_FIRST_VALUES:
        return "a first layer, whose inputs may be raw features; pure or layer_formats packs it"
    return None


def _is_small(matrix: Matrix, place: Place) -> bool:
    return _is_narrow(matrix, place) and prod(matrix.shape) <= _MOST_SMALL_VALUES


def _is_narrow(matrix: Matrix, place: Place) -> bool:
    """A transformer normalizes its layers' inputs, and a lone layer is the caller's own choice."""
    *_, outputs, inputs = matrix.shape
    if place.is_alone:
        return outputs < _TILE_ROWS
    return outputs == 1 or (not place.is_in_transformer and min(outputs, inputs) < _LEAST_WIDTH)


def _is_in_narrow_transformer(place: Place) -> bool:
    """A model of text keeps llama-quantize's size instead."""
    is_narrow = 0 < place.width <= _MOST_NARROW_BLOCKS
    return place.is_in_transformer and is_narrow and not place.is_for_text


def _at_least_eight_bits(format: str) -> str:
    """8-bit floats have only 4 bits of precision, so they do not count."""
    return format if format_info(format).base_name in _BYTE_FORMATS else _EIGHT_BITS


def _head_format(mixture: Mixture, matrix: Matrix) -> str:
    info = format_info(mixture.format)
    if info.name == "int8":  # one scale for a row is too few beside a head's outliers
        return _EIGHT_BITS
    if has_own_rows(info) or info.bits >= 8:
        return _at_least_eight_bits(mixture.format)
    format = mixture.head_format
    return format if fitting_format(format, matrix.shape[-1]) == format else _EIGHT_BITS
