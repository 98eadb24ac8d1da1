"""AutoGPTQ and GPTQModel: each output's codes are one stream of bits down a column of words."""

from collections.abc import Iterator

import numpy as np

from packmul._base.counting import divided_up
from packmul.checkpoints.published import unpacking
from packmul.checkpoints.published.layer import INDICES, WORDS, Codes, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS, Bytes

#: How much less than the zero point each layout stores.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    layout = settings.choice("checkpoint_format", "format", among=_ZERO_OFFSETS, default="gptq")
    settings.choice("is_marlin_format", among=[False], default=False)
    return (
        _layer(parts, settings.of_module(parts.module), _ZERO_OFFSETS[layout])
        for parts in entries.layers_with("qweight", "qzeros", "g_idx")
    )


def _layer(parts: Parts, settings: Settings, zero_offset: int) -> Layer:
    bits = settings.choice("bits", among=unpacking.BIT_WIDTHS)
    codes = parts.take("qweight", WORDS, (None, None))
    words, rows = codes.shape
    find = parts.take if settings.get("desc_act") and not _is_ordered(settings) else parts.optional
    groups = find("g_idx", INDICES, (None,))
    columns = 32 * words // bits if groups is None else groups.shape[0]
    parts.take("qweight", WORDS, (divided_up(columns * bits, 32), rows))
    length = unpacking.group_length(settings.size("group_size", default=-1), columns)
    scales = parts.take("scales", FLOATS, (divided_up(columns, length), rows))
    zeros = parts.take("qzeros", WORDS, (divided_up(columns, length), divided_up(rows * bits, 32)))
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
    has_borrows = bits != 3 and "gptqmodel" in str(settings.section("meta").get("quantizer"))

    def read_zero_points() -> Bytes:
        stored = zeros.read_bytes()
        if has_borrows:
            offsets = np.uint32(zero_offset * (0xFFFFFFFF // (2**bits - 1)))
            return unpacking.bit_fields((stored.view("<u4") + offsets).view(np.uint8), bits, rows)
        zero_points: Bytes = (unpacking.bit_fields(stored, bits, rows) + zero_offset) & (
            2**bits - 1
        )
        return zero_points

    def unpack() -> Codes:
        values = unpacking.bit_fields(unpacking.transposed_words(codes.read_bytes()), bits, columns)
        factors, zero_points = scales.read_floats().T, read_zero_points()
        return unpacking.in_groups(values, factors, scales.kind, zero_points.T, length, groups)

    return parts.layer(f"int{bits}", (rows, columns), unpack)


def _is_ordered(settings: Settings) -> bool:
    """Whether the order of quantization left each column in its group."""
    return bool(settings.get("static_groups")) or settings.get("group_size", default=-1) == -1
