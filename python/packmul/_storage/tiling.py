"""Chooses the matrix whose tiles hold a tensor's blocks.

The values keep their order whatever the choice. It decides how much of the tiles is padding, and
whether the kernels can take the tensor's rows.
"""

from collections.abc import Sequence
from math import lcm, prod

from packmul._base.formats import has_own_rows
from packmul._native import Format, layouts

TILE_ROWS = layouts.tile_rows
_STEP_COLUMNS = layouts.step_columns
_NEGLIGIBLE_PADDING = 4096  # values
_PADDING_FOR_THE_KERNEL = 65536  # values: a router or a classifier has few rows, but runs often
_WIDEST_STRIP = 1024


def stored_shape(shape: Sequence[int], format: Format) -> tuple[int, int]:
    """Rows and columns for a tensor of this shape, whose number of values the block divides."""
    values, block = prod(shape), format.block_values
    if values == 0 or has_own_rows(format):
        return prod(shape[:-1]), _round_up(shape[-1], block)

    def padding(columns: int) -> int:
        return _round_up(values // columns, TILE_ROWS) * _round_up(columns, _STEP_COLUMNS) - values

    row = _row_length(shape)
    is_small_matrix = len(shape) == 2 and padding(row) <= _PADDING_FOR_THE_KERNEL
    has_rows = is_small_matrix or values // row > TILE_ROWS // 2
    if row % lcm(block, _STEP_COLUMNS) == 0 and has_rows:
        return values // row, row
    # A stored row of several of the tensor's rows still suits the kernels.
    wide = lcm(row, block), lcm(row, block, _STEP_COLUMNS)
    widths = [width for width in wide if values % width == 0]
    for width in widths:
        if padding(width) <= max(values // 4, _NEGLIGIBLE_PADDING):
            return values // width, width
    # Too few such rows to fill a tile: cut the blocks into short strips.
    widths += [width for width in range(_WIDEST_STRIP, 0, -block) if values % width == 0]
    width = min(widths, key=padding)
    return values // width, width


def _row_length(shape: Sequence[int]) -> int:
    """The last size, with more of them where it is as short as a convolution's window."""
    length = shape[-1]
    if len(shape) > 3 and length < _STEP_COLUMNS and shape[0] >= TILE_ROWS:
        return prod(shape[1:])  # a convolution's filter
    for size in reversed(shape[1:-1]):
        if length >= _STEP_COLUMNS:
            break
        length *= size
    return length


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
