"""What each decoder returns, and the arithmetic that makes values of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from packmul._native import Format, layouts
from packmul.devices.plain.window import Window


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


class Decoder:
    """Reads the tiles of one format. It holds all its constants on one device."""

    #: Its temporaries for each value, in units of about 8 bytes.
    cost = 1

    def __init__(self, format: Format, device: torch.device) -> None:
        self._records = layouts.records(format)
        self._layout, self._place = self._records.layout, self._records.geometry
        #: A window starts and ends at multiples of this.
        self.record_columns = self._place.record_columns

    def __call__(self, window: Window) -> Levels:
        raise NotImplementedError
