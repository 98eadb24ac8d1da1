"""Reads plain floats, which tiles keep column by column."""

import torch
from torch import Tensor

from packmul._native import Format, layouts
from packmul.devices.plain.values import Decoder, Levels
from packmul.devices.plain.window import LANES, Window, by_rows

# The type of the values, and that of what a row has between its neighbours' values.
_TYPES = {
    layouts.Family.float16: (torch.float16, torch.int16),
    layouts.Family.bfloat16: (torch.bfloat16, torch.int32),
    layouts.Family.float32: (torch.float32, torch.int32),
}


class Floats(Decoder):
    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        self._type, self._unit = _TYPES[self._layout.family]

    def __call__(self, window: Window) -> Levels:
        return Levels(by_rows(self._units(window)).view(self._type))

    def can_copy(self, window: Window, out: Tensor) -> bool:
        """Whether `copy` can fill it, which saves one pass of two."""
        fits = out.dtype == self._type and out.shape == (window.rows, window.columns)
        return fits and out.is_contiguous() and not out.storage_offset() % 2

    def copy(self, window: Window, out: Tensor) -> None:
        units = self._units(window).movedim(-1, 1)
        out.view(self._unit).view(units.shape).copy_(units)

    def _units(self, window: Window) -> Tensor:
        stride = LANES * self._unit.itemsize
        units = self._place.record_bytes // stride, stride
        return window.in_records(self._place, self._unit, 0, units)
