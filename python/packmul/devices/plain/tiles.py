"""Reads numbers out of a window on some tiles, and makes values of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packmul._native import layouts

LANES = layouts.tile_rows
LINE = layouts.line_bytes
STEP = layouts.step_columns
EACH_BYTE = 0x01010101


class Window(NamedTuple):
    """Whole records of `count` tiles, or of `count` single rows if there are `picks`."""

    tiles: Tensor
    tile_bytes: int
    head_bytes: int
    first_column: int
    columns: int
    count: int  # type: ignore[assignment]
    first_tile: int = 0
    picks: tuple[Tensor, Tensor] | None = None
    """The tile and the lane of each row."""
    stored_tiles: int = 0

    @property
    def rows(self) -> int:
        return self.count if self.picks else self.count * LANES

    def view(self, dtype: torch.dtype, at: int, *axes: tuple[int, int]) -> Tensor:
        """[tiles, *axes, numbers], from byte `at` of each tile. An axis is a size and a stride."""
        size = dtype.itemsize
        whole = self.tiles[: self.stored_tiles * self.tile_bytes].view(dtype)
        axes = ((self.stored_tiles if self.picks else self.count, self.tile_bytes), *axes)
        return whole.as_strided(
            [count for count, _ in axes],
            [stride // size for _, stride in axes],
            whole.storage_offset() + (self.first_tile * self.tile_bytes + at) // size,
        )

    def numbers(self, dtype: torch.dtype, at: int, *axes: tuple[int, int]) -> Tensor:
        """[count, *axes, lanes], where the rows' numbers lie side by side. Picks have one lane."""
        numbers = self.view(dtype, at, *axes, (LANES, dtype.itemsize))
        if self.picks is None:
            return numbers
        return numbers[self.picks[0], ..., self.picks[1]].contiguous().unsqueeze(-1)

    def in_records(
        self, place: layouts.RecordGeometry, dtype: torch.dtype, at: int, *axes: tuple[int, int]
    ) -> Tensor:
        """[count, records, *axes, lanes], from byte `at` of each record."""
        at += self.head_bytes + self.first_column // place.record_columns * place.record_bytes
        records = self.columns // place.record_columns, place.record_bytes
        return self.numbers(dtype, at, records, *axes)

    def lines(self, place: layouts.RecordGeometry, at: int, count: int) -> Tensor:
        """[count, records, lines, lanes] words."""
        return self.in_records(place, torch.int32, at, (count, LINE))

    def steps(self, place: layouts.RecordGeometry) -> Tensor:
        """[count, records, steps, lines, lanes] words."""
        steps = place.record_columns // STEP, place.step_bytes
        lines = place.step_bytes // LINE, LINE
        return self.in_records(place, torch.int32, place.steps_at, steps, lines)


def by_rows(numbers: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A new matrix, with a row for each lane of [tiles, ..., lanes]."""
    moved = numbers.movedim(-1, 1)
    rows = moved.to(dtype or numbers.dtype, memory_format=torch.contiguous_format, copy=True)
    return rows.view(moved.shape[0] * moved.shape[1], -1)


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


class Levels(NamedTuple):
    """Rows of `level * scale + origin`. Equal groups of neighbours share a scale and an origin.

    No tensor is a view of the tiles. With origins, the products are exact in float32.
    """

    levels: Tensor
    scales: Tensor | None = None
    origins: Tensor | None = None

    def some_rows(self, first: int, count: int) -> "Levels":
        if count == len(self.levels):
            return self
        return Levels(*(it if it is None else it[first : first + count] for it in self))  # type: ignore[arg-type]

    def in_float32(self) -> Tensor:
        """The values. This may use up the levels."""
        values = self.levels.float()
        if self.scales is not None:
            groups = values.view(*self.scales.shape, -1).mul_(self.scales.unsqueeze(-1))
            if self.origins is not None:
                groups.add_(self.origins.unsqueeze(-1))
        return values

    def write(self, out: Tensor, converts_in_passing: bool) -> None:
        """Rounds the float32 values to `out`."""
        if self.scales is None:
            out.copy_(self.levels)
        elif converts_in_passing:
            shape = *self.scales.shape, -1
            factors = self.levels.view(shape), self.scales.unsqueeze(-1)
            if self.origins is None:
                torch.mul(*factors, out=out.view(shape))
            else:
                torch.addcmul(self.origins.unsqueeze(-1), *factors, out=out.view(shape))
        elif out.dtype == torch.float32 and out.is_contiguous():
            self._replace(levels=out.copy_(self.levels)).in_float32()
        else:
            out.copy_(self.in_float32())
