"""Decodes a weight part by part into one buffer, so that it is never dense as a whole."""

from collections.abc import Iterator

import torch
from torch import Tensor

from packmul.devices.engine import Engine
from packmul.devices.weight import DeviceWeight

# Whole tiles of a GPU's matmul and whole blocks if they fit, or else steps, tiles or vectors.
_UNITS = 256, 32, 16, 8, 1


def slabs(
    engine: Engine,
    weight: DeviceWeight,
    dtype: torch.dtype,
    divisor: Tensor | None = None,
    *,
    by_columns: bool = False,
) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows or columns with their values, each valid until the next is asked for.

    Only ranges of rows take a divisor.
    """
    count, length = (weight.columns, weight.rows) if by_columns else (weight.rows, weight.columns)
    step = slab_size(count, engine.slab_bytes(weight) // (length * dtype.itemsize))
    decoded = torch.float32 if dtype == torch.float64 else dtype
    buffer = weight.tiles.new_empty(step * length, dtype=decoded)
    for first in range(0, count, step):
        size = min(step, count - first)
        rectangle = (0, length, first, size) if by_columns else (first, size, 0, length)
        part = weight.slice(*rectangle)
        slab = buffer.as_strided((part.rows, part.columns), (part.columns, 1))
        engine.decode(part, slab, divisor)
        yield slice(first, first + size), slab if decoded == dtype else slab.to(dtype)


def slab_size(count: int, most: int) -> int:
    """For the fewest slabs of at most `most`, as even as their unit allows. It is at least 1."""
    if count <= most:
        return count
    most = max(1, most)
    unit = next(unit for unit in _UNITS if unit <= most)
    units = -(-count // unit)
    slab_count = -(-units // (most // unit))
    return -(-units // slab_count) * unit
