"""The part of some tiles that is decoded at once, and views of the numbers in it."""

from typing import NamedTuple

import torch
from torch import Tensor

from packmul._native import layouts

LANES = layouts.tile_rows
LINE = layouts.line_bytes
STEP = layouts.step_columns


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
