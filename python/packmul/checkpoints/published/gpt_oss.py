"""gpt-oss: stacks of experts in MXFP4, which transformers holds as [experts, in, out]."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from packmul.checkpoints.published import unpacking
from packmul.checkpoints.published.layer import Entries, Layer
from packmul.checkpoints.published.settings import Settings

_STACKS = ("gate_up_proj", "down_proj")
MARKS = tuple(f"{stack}_blocks" for stack in _STACKS)


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    for stack in _STACKS:
        for parts in entries.layers_with(f"{stack}_blocks", f"{stack}_scales"):
            codes = parts.take(f"{stack}_blocks", ["U8"], (None, None, None, 16))
            scales = parts.take(f"{stack}_scales", ["U8", "F8_E8M0"], codes.shape[:-1])
            experts, rows, groups = scales.shape
            unpack = partial(unpacking.mxfp4, codes, scales)
            layer = parts.layer("mxfp4", (experts, 32 * groups, rows), unpack, stack)
            yield replace(layer, is_transposed=True)
