"""The packed weights of packmul's own safetensors files as the input, one in memory at a time."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from packmul import format_info
from packmul._base.formats import has_own_rows
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.safetensors.flat import assemble
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint, as_matrix
from packmul.checkpoints.writing import scale_of
from packmul.converter.source import SourceTensor, dense


class PackedWeights:
    def __init__(self, header: SafetensorsHeader) -> None:
        self._header = header
        self._weight = lru_cache(maxsize=1)(self._read)

    def __contains__(self, name: str) -> bool:
        return self._header.is_packed(name)

    def tensor(self, name: str) -> SourceTensor:
        """Rows of blocks stay so. Any other weight reads as its float32 values."""
        info = self._header.tensors[name]
        shape = info.shape or (1,)
        format = format_info(info.format)
        has_rows = shape[-1] % format.block_values == 0 and not has_own_rows(format)
        keeps_blocks = has_rows and info.format not in PLAIN_DTYPES and self._is_only_blocks(name)

        def read(start: int, stop: int) -> Tensor:
            rows = self._weight(name)[start:stop]
            return rows if keeps_blocks else dense(rows)

        if keeps_blocks:
            return SourceTensor(name, shape, info.format, info.nbytes, read)
        return SourceTensor(name, shape, "f32", info.nbytes, read, decoded_from=info.format)

    def _is_only_blocks(self, name: str) -> bool:
        """Whether its rows of blocks are all there is to it, by its description."""
        stored = self._header.stored[name]
        if len(stored.keys) > 1:
            return False
        empty = assemble(name, stored, {"blocks": torch.empty(0, dtype=torch.uint8, device="meta")})
        return scale_of(empty) == 1 and empty.is_contiguous() and not empty.storage_offset()

    def _read(self, name: str) -> Tensor:
        with SafetensorsCheckpoint(self._header, torch.float32) as checkpoint:
            return as_matrix(checkpoint[name])
