"""Turns packed bits into bytes, four at a time in int32 words, and bytes into table entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packmul.devices.plain.window import LANES

EACH_BYTE = 0x01010101


def table(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    """A constant on the device. Integers wrap around."""
    return torch.tensor(np.asarray(values).astype(dtype), device=device)


def look_up(entries: Tensor, keys: Tensor) -> Tensor:
    """The entry of each key."""
    return entries.index_select(0, keys.to(torch.int32).reshape(-1)).view(keys.shape)


def across_lanes(values: Sequence[int], device: torch.device) -> Tensor:
    """[values, lanes] words. Operators run faster on that than on a broadcast."""
    return table([[value] * LANES for value in values], np.int32, device)


class Unpacker:
    """Reads a `Packing` of tiles/geometry.hpp: from [..., lines, lanes] to [..., quads, lanes]."""

    def __init__(self, quads: list[list[tuple[int, int, int]]], device: torch.device) -> None:
        self.lines = 1 + max(line for pieces in quads for line, _, _ in pieces)
        self._quads = len(quads)
        self._is_plain = self.lines == self._quads
        # Only the last quads have several pieces. Those with fewer than others repeat one.
        split = [pieces for pieces in quads if len(pieces) > 1]
        self._split = len(split)
        self._later = range(1, max(map(len, quads)))
        pieces = [it[0] for it in quads]
        pieces += [it[min(turn, len(it) - 1)] for turn in self._later for it in split]
        self._sources = table([line for line, _, _ in pieces], np.int64, device)
        self._shifts = across_lanes([shift for _, shift, _ in pieces], device)
        self._masks = across_lanes([mask * EACH_BYTE for _, _, mask in pieces], device)

    def __call__(self, words: Tensor) -> Tensor:
        """Numbers of 8 bits come back as they are, so the result must not be written to."""
        if self._is_plain:
            return words
        shifts, masks = self._shifts, self._masks
        if words.shape[-1] == 1:
            shifts, masks = shifts[:, :1], masks[:, :1]
        pieces = (
            words.index_select(-2, self._sources).bitwise_right_shift_(shifts).bitwise_and_(masks)
        )
        if not self._split:
            return pieces
        split = pieces.narrow(-2, self._quads - self._split, self._split)
        for turn in self._later:
            split.bitwise_or_(
                pieces.narrow(-2, self._quads + (turn - 1) * self._split, self._split)
            )
        return pieces.narrow(-2, 0, self._quads)


def less(words: Tensor, zero: int) -> Tensor:
    """Words of signed bytes, each `zero` below the unsigned one."""
    return (words.view(torch.uint8) - zero).view(torch.int32) if zero else words
