"""What `Weight` is to the CPU's kernels, for tensors on any device."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from packmul._native import Format


class DeviceWeight(NamedTuple):
    """A range of rows and columns of shared tiles. Its values are `scale` times the stored ones."""

    tiles: Tensor
    format: Format
    stored_rows: int
    stored_columns: int
    scale: float
    first_row: int
    rows: int
    first_column: int
    columns: int

    @staticmethod
    def whole(
        tiles: Tensor, format: Format, rows: int, columns: int, scale: float
    ) -> "DeviceWeight":
        return DeviceWeight(tiles, format, rows, columns, scale, 0, rows, 0, columns)

    def slice(self, row: int, rows: int, column: int, columns: int) -> "DeviceWeight":
        return DeviceWeight(
            *self[:5], self.first_row + row, rows, self.first_column + column, columns
        )


class MatrixAdditions(NamedTuple):
    """What `Additions` is in C++, for a matrix of which a product takes only the `channels`."""

    channels: slice
    input_scale: Tensor | None
    input_order: Tensor | None
    adapters: tuple[Tensor, Tensor, Tensor] | None  # down, up and gains
    delta: Tensor | None

    def of_rows(self, rows: slice) -> "MatrixAdditions":
        adapters = self.adapters and (self.adapters[0], self.adapters[1][rows], self.adapters[2])
        delta = None if self.delta is None else self.delta[rows]
        return self._replace(adapters=adapters, delta=delta)


class Window(NamedTuple):
    """What `Window` is in C++, with a number for each of a convolution's axes of space."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
