"""Takes bit fields out of bytes, a slab at a time, so that the steps stay in the cache."""

from collections.abc import Iterator

import numpy as np

from packmul._base.counting import divided_up
from packmul.checkpoints.safetensors.table import Bytes

_SLAB_VALUES = 1 << 18
_BAND_ROWS = 64


def slabs(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _SLAB_VALUES // columns)
    return (slice(first, first + step) for first in range(0, rows, step))


def unpack(stream: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` fields of each row, lowest bits first."""
    if bits == 8:
        return stream[:, :count]
    fields = np.empty((len(stream), count), np.uint8)
    for rows in slabs(*fields.shape):
        spread = nibbles(stream[rows]) if bits == 4 else _spread(stream[rows], bits)
        fields[rows] = spread[:, :count]
    return fields


def nibbles(stream: Bytes) -> Bytes:
    pairs = stream.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def transposed_words(matrix: Bytes) -> Bytes:
    """Of a matrix of 32-bit words. In bands, since a whole column would not stay in the cache."""
    words = matrix.view(np.uint32)
    result = np.empty(words.shape[::-1], np.uint32)
    for first in range(0, len(words), _BAND_ROWS):
        result[:, first : first + _BAND_ROWS] = words[first : first + _BAND_ROWS].T
    return result.view(np.uint8)


def _spread(stream: Bytes, bits: int) -> Bytes:
    """Eight fields fill `bits` bytes. Three halvings move each to its own byte of a 64-bit word."""
    rows, length = stream.shape
    words = np.zeros((rows, divided_up(length, bits)), "<u8")
    for byte in range(bits):
        column = stream[:, byte::bits]
        words.view(np.uint8)[:, byte::8][:, : column.shape[1]] = column
    for fields, lanes in ((4, 1), (2, 0x0000000100000001), (1, 0x0001000100010001)):
        mask = np.uint64(((1 << fields * bits) - 1) * lanes)
        upper = (words >> np.uint64(fields * bits)) & mask
        words &= mask
        words |= upper << np.uint64(8 * fields)
    return words.view(np.uint8)
