"""Reads plain floats, which tiles keep column by column."""

import torch

from packmul._native import Format, layouts
from packmul.devices.plain.values import Levels
from packmul.devices.plain.window import LANES, Window, by_rows

# The type of the values, and that of what a row has between its neighbours' values.
TYPES = {
    layouts.Family.float16: (torch.float16, torch.int16),
    layouts.Family.bfloat16: (torch.bfloat16, torch.int32),
    layouts.Family.float32: (torch.float32, torch.int32),
}


class Floats:
    cost = 1

    def __init__(self, format: Format, device: torch.device) -> None:
        records = layouts.records(format)
        self._place = records.geometry
        self.record_columns = self._place.record_columns
        self._type, self._unit = TYPES[records.layout.family]

    def __call__(self, window: Window) -> Levels:
        stride = LANES * self._unit.itemsize
        units = self._place.record_bytes // stride, stride
        return Levels(
            by_rows(window.in_records(self._place, self._unit, 0, units)).view(self._type)
        )
