"""Decodes formats whose size of groups and type of scales are options."""

import math

import numpy as np
import torch
from torch import Tensor

from packmul._base.tensors import FLOAT_FORMATS
from packmul._native import Format, layouts
from packmul.devices.plain.bits import Unpacker, less, look_up, table
from packmul.devices.plain.values import Decoder, Levels
from packmul.devices.plain.window import LANES, Window, by_rows

_SCALE_TYPES = {name: dtype for dtype, name in FLOAT_FORMATS.items()}


class Grouped(Decoder):
    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        self._group = format.group_values
        self._head = layouts.grouped_head(format)
        self._codes = Unpacker(self._records.codes, device)
        values = layouts.code_values(format)
        self._values = None if self._layout.holds_integers else table(values, np.float32, device)
        self._scale_type = _SCALE_TYPES.get(format.scale_type, torch.uint8)
        self._byte_scales = None
        if scales := layouts.byte_scales(format):
            # Integers count in a power of two, which such scales can take on exactly.
            unit = values[1] if self._layout.holds_integers else 1
            self._byte_scales = table(np.multiply(scales, unit), np.float32, device)

    def __call__(self, window: Window) -> Levels:
        if self._byte_scales is None:
            scales = self._of_groups(window, self._scale_type, 0, torch.float32)
        else:
            scales = look_up(
                self._byte_scales, self._of_groups(window, torch.uint8, 0, torch.int32)
            )
        return Levels(self._levels(window), scales)

    def _levels(self, window: Window) -> Tensor:
        if self._values is not None:
            return look_up(self._values, self._keys(window))
        words = self._codes(window.steps(self._place))
        if not self._head.zero_points_at:
            return by_rows(less(words, self._layout.code_zero)).view(torch.int8)
        levels = by_rows(words).view(torch.uint8).float()
        zeros = self._of_groups(window, torch.uint8, self._head.zero_points_at, torch.float32)
        levels.view(*zeros.shape, -1).sub_(zeros.unsqueeze(-1))
        return levels

    def _keys(self, window: Window) -> Tensor:
        if not self._layout.holds_small_floats:
            return by_rows(self._codes(window.steps(self._place))).view(torch.uint8)
        # Their lines are four columns of a byte for each row, which unpack as any other bytes do.
        columns = window.in_records(self._place, torch.uint8, 0, (4 * self._codes.lines, LANES))
        *records, _, lanes = columns.shape
        words = columns.view(*records, -1, 4 * lanes).view(torch.int32)
        codes = self._codes(words).view(torch.uint8).unflatten(-1, (4, lanes))
        return by_rows(codes, torch.int32)

    def _of_groups(
        self, window: Window, stored: torch.dtype, at: int, dtype: torch.dtype
    ) -> Tensor:
        """A number from the head for each of some equal runs of columns within groups."""
        group, entry = self._group, self._head.entry_bytes
        first, begin = divmod(window.first_column, group)
        end = begin + window.columns
        count = -(-end // group)
        numbers = by_rows(window.numbers(stored, first * entry + at, (count, entry)), dtype)
        run = math.gcd(group, begin, end)
        if count == 1 or run == group:
            return numbers
        starts = torch.arange(begin, end, run, device=numbers.device)
        return numbers.index_select(1, starts.floor_divide_(group))
