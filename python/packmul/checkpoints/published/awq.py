"""AutoAWQ's gemm layout: a word holds one input's codes for eight outputs."""

from collections.abc import Iterator

import numpy as np

from packmul._base.counting import divided_up
from packmul.checkpoints.published import unpacking
from packmul.checkpoints.published.layer import WORDS, Codes, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS, Bytes, Entry

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    _group_size(settings)
    layers = entries.layers_with("qweight", "qzeros")
    return (_layer(parts, _group_size(settings.of_module(parts.module))) for parts in layers)


def _group_size(settings: Settings) -> int:
    """It is all that may vary."""
    settings.choice("version", "format", "checkpoint_format", among=["gemm"], default="gemm")
    settings.choice("bits", "w_bit", among=[4], default=4)
    settings.choice("zero_point", among=[True], default=True)
    if settings.get("backend") == "llm-awq":
        raise settings.refusal(("backend",), "packmul reads only AutoAWQ's layout")
    return settings.size("group_size", "q_group_size", default=128)


def _layer(parts: Parts, group_size: int) -> Layer:
    codes = parts.take("qweight", WORDS, (None, None))
    columns, words = codes.shape
    length = unpacking.group_length(group_size, columns)
    scales = parts.take("scales", FLOATS, (divided_up(columns, length), 8 * words))
    zeros = parts.take("qzeros", WORDS, (divided_up(columns, length), words))

    def unpack() -> Codes:
        factors = scales.read_floats().T
        return unpacking.in_groups(
            _by_output(codes), factors, scales.kind, _by_output(zeros), length
        )

    return parts.layer("int4", (8 * words, columns), unpack)


def _by_output(entry: Entry) -> Bytes:
    words = unpacking.transposed_words(entry.read_bytes()).view("<u4")
    rows, columns = words.shape
    codes = np.empty((rows, 8, columns), np.uint8)
    for slab in unpacking.slabs(rows, 8 * columns):
        for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
            codes[slab, output] = words[slab] >> 4 * nibble
        codes[slab] &= 15
    return codes.reshape(8 * rows, columns)
