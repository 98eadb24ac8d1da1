"""From the bytes that schemes store to codes and blocks, in slabs that stay in the cache."""

from collections.abc import Iterator

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published.layer import Blocks, Codes
from packmul.checkpoints.safetensors.table import Bytes, Entry, Floats

_SLAB_VALUES = 1 << 18
_BAND_ROWS = 64
BIT_WIDTHS = (2, 3, 4, 8)
_E8M0_NAN = 255
_E4M3_NAN = 127  # Higher bytes are negative.
_GROUPS_IN_NVFP4_BLOCK = 4


def slabs(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _SLAB_VALUES // columns)
    return (slice(first, first + step) for first in range(0, rows, step))


def bit_fields(stream: Bytes, bits: int, count: int) -> Bytes:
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


def group_length(group_size: int, columns: int) -> int:
    return columns if group_size == -1 else min(group_size, columns)


def in_groups(
    codes: Bytes,
    scales: Floats,
    scale_kind: str,
    zero_points: Bytes,
    length: int,
    group_of_column: Entry | None = None,
) -> Codes:
    """Unsigned codes. With act-order, the columns of each group are brought together."""
    columns, order = codes.shape[1], None
    if group_of_column is not None:
        groups, in_order = group_of_column.read_indices(), np.arange(columns) // length
        if not np.array_equal(groups, in_order):
            order = np.argsort(groups, kind="stable")
            if not np.array_equal(groups[order], in_order):
                raise Error(f"{group_of_column.where} does not give each group {length} columns")
            codes = codes.take(order, axis=1)
    options = {"group_size": -1 if length == columns else length}
    return Codes(codes, scales, scale_kind, options, zero_points, order)


def scaled_rows(codes: Bytes, scales: Floats) -> Blocks:
    """Signed bytes with a scale for each row, or one for all, as the format int8."""
    rows = np.empty((len(codes), 4 + codes.shape[1]), np.uint8)
    rows[:, :4] = scales.astype("<f4").reshape(-1, 1).view(np.uint8)
    rows[:, 4:] = codes
    return Blocks(rows, codes.shape)


def mxfp4(codes: Entry, scales: Entry) -> Blocks:
    """Of E2M1 codes with the even one in a byte's low half, as `nvfp4` takes them too."""
    exponents = scales.read_bytes().reshape(-1)
    if exponents.max() == _E8M0_NAN:
        raise Error(f"{scales.where} holds NaN")
    blocks = np.empty((len(exponents), 17), np.uint8)
    blocks[:, 0] = exponents
    blocks[:, 1:] = _split_halves(codes.read_bytes().reshape(-1, 16))
    return Blocks(blocks, (*scales.shape[:-1], 32 * scales.shape[-1]))


def nvfp4(codes: Entry, scales: Entry, factor: float) -> Blocks:
    factors, pairs = scales.read_bytes(), codes.read_bytes()
    if factors.max() >= _E4M3_NAN:
        raise Error(f"{scales.where} holds NaN or a negative scale")
    rows, groups = factors.shape
    if rows * groups % _GROUPS_IN_NVFP4_BLOCK:
        padding = divided_up(rows, _GROUPS_IN_NVFP4_BLOCK) * _GROUPS_IN_NVFP4_BLOCK - rows
        factors, pairs = (np.pad(it, ((0, padding), (0, 0))) for it in (factors, pairs))
    halves = _split_halves(pairs.reshape(-1, 8))
    blocks = np.hstack([factors.reshape(-1, 4), halves.reshape(-1, 32)])
    return Blocks(blocks, (len(factors), 16 * groups), factor)


def _split_halves(groups: Bytes) -> Bytes:
    """In place. ggml has a group's first half in the low nibbles, and its second in the high."""
    words = groups.view("<u8")
    for slab in slabs(len(groups), 2 * groups.shape[1]):
        codes = nibbles(groups[slab]).view("<u8")
        for word in range(half := words.shape[1]):
            words[slab, word] = codes[:, word] | codes[:, half + word] << np.uint64(4)
    return groups
