"""Decodes blocks of small codes: those that store each code, and those in base three."""

import numpy as np
import torch
from torch import Tensor

from packmul._native import Format, layouts
from packmul.devices.plain.bits import Unpacker, less, look_up, table
from packmul.devices.plain.values import Decoder, Levels
from packmul.devices.plain.window import LANES, Window, by_rows


class Codes(Decoder):
    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        records, layout = self._records, self._layout
        self._codes = Unpacker(records.codes, device)
        self._subs = Unpacker(records.subs, device) if records.subs else None
        scales = layouts.byte_scales(format)
        self._byte_scales = table(scales, np.float32, device) if scales else None
        self._pairs = _pairs_of(layout.levels, device) if layout.has_table else None

    def __call__(self, window: Window) -> Levels:
        return Levels(self._levels(window), *self._grids(window))

    def _levels(self, window: Window) -> Tensor:
        words = self._codes(window.steps(self._place))
        if self._pairs is not None:
            return look_up(self._pairs, by_rows(words).view(torch.int16)).view(torch.int8)
        if self._layout.level_step != 1:
            words = words * self._layout.level_step
        return by_rows(less(words, self._layout.code_zero)).view(torch.int8)

    def _grids(self, window: Window) -> tuple[Tensor, Tensor | None]:
        layout, place = self._layout, self._place
        groups = layout.block // layout.group
        if self._byte_scales is not None:
            scales = window.in_records(place, torch.uint8, 0, (groups, LANES))
            return look_up(self._byte_scales, by_rows(scales, torch.int32)), None

        planes = 1 if layout.offset == layouts.Offset.none else 2
        halves = window.in_records(place, torch.float16, 0, (planes, 2 * LANES))
        grids = [by_rows(plane, torch.float32) for plane in halves.unbind(2)]
        if layout.offset == layouts.Offset.subtracted:
            grids[1].neg_()
        if self._subs is not None:
            words = self._subs(window.lines(place, place.subs_at, self._subs.lines))
            for plane, quads in enumerate(words.chunk(planes, 2)):
                subs = by_rows(quads).view(torch.uint8).float()
                if plane == 0 and layout.sub_zero:
                    subs.sub_(layout.sub_zero)
                subs.view(window.rows, -1, groups).mul_(grids[plane].unsqueeze(-1))
                grids[plane] = subs
        return grids[0], grids[1] if planes == 2 else None


def _pairs_of(levels: list[int], device: torch.device) -> Tensor:
    """The levels of two codes in neighbouring bytes. That halves the look-ups."""
    pairs = np.zeros((len(levels), 256, 2), np.int8)
    pairs[:, : len(levels), 0] = levels
    pairs[:, :, 1] = np.array(levels)[:, None]
    return table(pairs.view(np.int16).reshape(-1), np.int16, device)


class BaseThree(Decoder):
    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        places = sorted(
            (first_code + digit * count + i, (first_byte + i) // 4, 3**digit)
            for first_byte, count, first_code, digits in layouts.digit_runs
            for digit in range(digits)
            for i in range(0, count, 4)
        )
        self._lines = 1 + max(line for _, line, _ in places)
        self._sources = table([line for _, line, _ in places], np.int64, device)
        self._powers = table([[power] * 4 for _, _, power in places], np.uint8, device).view(-1)

    def __call__(self, window: Window) -> Levels:
        place = self._place
        words = window.lines(place, place.steps_at, self._lines).index_select(2, self._sources)
        fractions = (
            by_rows(words).view(torch.uint8).view(-1, self.record_columns).mul_(self._powers)
        )
        levels = (
            fractions.to(torch.int16).mul_(3).bitwise_right_shift_(8).sub_(self._layout.code_zero)
        )
        scales = by_rows(window.in_records(place, torch.float16, 0), torch.float32)
        return Levels(levels.view(window.rows, -1), scales)
