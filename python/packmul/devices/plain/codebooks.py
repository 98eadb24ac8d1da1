"""Decodes codebook formats, with one look-up for each quad: by its index and its four flags."""

import numpy as np
import torch
from torch import Tensor

from packmul._native import Format, layouts
from packmul.devices.plain.bits import EACH_BYTE, Unpacker, look_up, table
from packmul.devices.plain.values import Decoder, Levels
from packmul.devices.plain.window import STEP, Window, by_rows

_Flags = layouts.Flags
# Times this, the lowest bits of a word's four bytes meet in bits 24 to 27.
_GATHER_BITS = 0x01020408
_ALL_FOUR = 15


class Codebooks(Decoder):
    cost = 2

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        records, layout = self._records, self._layout
        self._subs, self._high_indices, self._flags = (
            Unpacker(it, device) if it else None
            for it in (records.subs, records.high_indices, records.flags)
        )
        # A flag picks the other half of the levels.
        flagged = (np.arange(16)[:, None] >> np.arange(4) & 1) * (len(layout.levels) // 2)
        codes = np.reshape(records.codebook, (-1, 1, 4)) + flagged
        quads = np.array(layout.levels, np.int8)[codes].view(np.int32)
        self._quads = table(quads.reshape(-1), np.int32, device)
        each = np.arange(STEP // 4)
        self._entry_quads = layout.entry_values // 4
        self._quad_keys = table(each[:, None] % self._entry_quads * 16, np.int32, device)
        self._flag_shifts = table((each // 2 + each % 2 * 4)[:, None], np.int32, device)

    def __call__(self, window: Window) -> Levels:
        layout, place = self._layout, self._place
        steps = window.steps(place)
        subs = None
        if self._subs is not None:
            subs = _bytes_of(self._subs(window.lines(place, place.subs_at, self._subs.lines)))

        if self._flags is not None:
            eights = _bytes_of(self._flags(window.lines(place, place.flags_at, self._flags.lines)))
            flags = eights.mul_(_ALL_FOUR).repeat_interleave(2, 2)
        elif layout.flags == _Flags.each_group:
            assert subs is not None
            flags = (
                (subs >> layout.sub_bits).mul_(_ALL_FOUR).repeat_interleave(layout.group // 4, 2)
            )
        else:
            line = steps[:, :, :, -1:]
            if layout.flags == _Flags.seven_of_eight:
                hidden = _xor_of_nibbles(line)
                line = line ^ hidden
                subs = hidden if subs is None else torch.cat([hidden, subs.unsqueeze(3)], 3)
            flags = (line >> self._flag_shifts).bitwise_and_(EACH_BYTE).mul_(_GATHER_BITS)
            flags.bitwise_right_shift_(24)

        keys = flags.view(*steps.shape[:3], STEP // 4, -1).add_(self._quad_keys)
        indices = self._indices(window, steps).unsqueeze(-2)
        keys.view(*indices.shape[:3], self._entry_quads, -1).add_(
            indices, alpha=16 * self._entry_quads
        )
        assert subs is not None
        scales = by_rows(subs & (1 << layout.sub_bits) - 1, torch.float32).mul_(2).add_(1)
        units = by_rows(window.in_records(place, torch.float16, 0), torch.float32)
        scales.view(*units.shape, -1).mul_(units.div_(layout.scale_divisor).unsqueeze(-1))
        return Levels(look_up(self._quads, by_rows(keys)).view(torch.int8), scales)

    def _indices(self, window: Window, steps: Tensor) -> Tensor:
        """[count, records, entries, lanes]."""
        low = steps[:, :, :, : STEP // self._layout.entry_values // 4]
        indices = _bytes_of(low)
        if self._high_indices is not None:
            lines = window.lines(self._place, self._place.high_indices_at, self._high_indices.lines)
            indices.add_(_bytes_of(self._high_indices(lines)), alpha=256)
        return indices


def _bytes_of(quads: Tensor) -> Tensor:
    """[count, records, numbers, lanes] in int32, from [count, records, ..., lanes] words."""
    numbers = torch.unflatten(quads.view(torch.uint8), -1, (-1, 4)).transpose(-1, -2)
    return numbers.to(torch.int32, memory_format=torch.contiguous_format).flatten(2, -2)


def _xor_of_nibbles(words: Tensor) -> Tensor:
    for shift in 16, 8, 4:
        words = (words >> shift).bitwise_xor_(words)
    return words.bitwise_and_(15)
