"""The packed weights of safetensors files as the input, one in memory at a time."""

from __future__ import annotations

from functools import lru_cache, partial

import torch
from torch import Tensor

from packmul import format_info
from packmul._base.formats import has_own_rows
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.reading import PLAIN_DTYPES, Checkpoint
from packmul.checkpoints.safetensors.flat import assemble
from packmul.checkpoints.safetensors.reading import as_matrix
from packmul.checkpoints.writing import scale_of
from packmul.converter.source import SourceTensor, dense
from packmul.quantizers.fine_tunes import FineTune


class PackedWeights:
    def __init__(self, header: PublishedHeader, file: Checkpoint) -> None:
        self._header = header
        self._weight = lru_cache(maxsize=1)(lambda name: as_matrix(file[name]))

    def __contains__(self, name: str) -> bool:
        return self._header.is_packed(name)

    def tensor(self, name: str) -> SourceTensor:
        """Rows of blocks stay so. Any other weight reads as its float32 values."""
        info = self._header.tensors[name]
        shape = info.shape or (1,)
        format = format_info(info.format)
        has_rows = shape[-1] % format.block_values == 0 and not has_own_rows(format)
        parts = {} if name in self._header.layers else self._header.stored[name].keys
        is_plain = len(parts) == 1 and self._is_only_blocks(name)
        keeps_blocks = has_rows and info.format not in PLAIN_DTYPES and is_plain

        def read(start: int, stop: int) -> Tensor:
            rows = self._weight(name)[start:stop]
            return rows if keeps_blocks else dense(rows)

        if keeps_blocks:
            return SourceTensor(name, shape, info.format, info.nbytes, read)
        has_changes = "delta" in parts or "down" in parts
        sample = partial(self._fine_tune, name) if has_changes else None
        return SourceTensor(
            name, shape, "f32", info.nbytes, read, decoded_from=info.format, fine_tune=sample
        )

    def _fine_tune(self, name: str, row_length: int) -> FineTune | None:
        weight = self._weight(name)
        # GPT-2's layers hold the transpose of what is packed, and llama.cpp's layout undoes that.
        is_turned = not weight.is_contiguous() and len(weight) == row_length
        return FineTune.carried_by(weight.t() if is_turned else weight)

    def _is_only_blocks(self, name: str) -> bool:
        """Whether its rows of blocks are all there is to it, by its description."""
        stored = self._header.stored[name]
        empty = assemble(name, stored, {"blocks": torch.empty(0, dtype=torch.uint8, device="meta")})
        return scale_of(empty) == 1 and empty.is_contiguous() and not empty.storage_offset()
