"""Which values each scale of a copy belongs to, in the whole matrix and in any view of it."""

from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._base.counting import divided_up
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul._storage.geometry import Geometry, Rectangle

EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_MX_BLOCK = 32
_FP8_BLOCK = 128

Pair = tuple[int, int]


class Place(NamedTuple):
    """Where a view lies in the tensor that the scales are for, counted in row order."""

    whole: tuple[int, ...]
    view: Geometry

    @staticmethod
    def filling(shape: tuple[int, ...]) -> "Place":
        return Place(shape, Geometry.contiguous(shape))

    @property
    def matrix(self) -> Pair:
        return matrix_shape(self.whole)

    def has_all(self) -> bool:
        return self.view.is_run() and prod(self.view.shape) == prod(self.whole)

    def rectangle(self) -> Rectangle | None:
        if self.has_all() and matrix_shape(self.view.shape) == self.matrix:
            return Rectangle(0, self.matrix[0], 0, self.matrix[1])
        return self.view.rectangle(max(1, self.matrix[1]))


class Scales(NamedTuple):
    """A matrix of scales, and the rows and columns that share each."""

    grid: Tensor
    block: Pair

    @staticmethod
    def of(scales: Tensor, shape: tuple[int, ...], forward: bool, block: Pair | None) -> "Scales":
        if len(readings := Scales.readings(scales, shape, forward, block)) == 1:
            return readings[0]
        side, wanted = ("fwd", "[out, in / 32]") if forward else ("bwd", "[out / 32, in]")
        given = f"PostQuantWeight: scale_{side} is {scales.dtype} {list(scales.shape)}, which"
        weight = f"a weight of shape {list(shape)}"
        if readings:
            choices = " or ".join(str(reading.block) for reading in readings)
            raise Error(f"{given} fits {weight} in several ways. Give block_{side}: {choices}.")
        if block is not None:
            raise Error(f"{given} does not fit {weight} in blocks of {block[0]} x {block[1]}.")
        raise Error(
            f"{given} does not fit {weight}. It is E8M0 of shape {wanted}, or floats for the "
            f"tensor, its rows, its columns or its blocks. For other blocks give block_{side}."
        )

    @staticmethod
    def readings(
        scales: Tensor, shape: tuple[int, ...], forward: bool, block: Pair | None = None
    ) -> list["Scales"]:
        """Each likely way in which the scales cover a weight of this shape."""
        rows, columns = matrix_shape(shape)
        is_exponent = scales.dtype in EXPONENT_TYPES
        if not is_exponent and scales.dtype not in DTYPES:
            return []
        if block is None and scales.shape == shape:
            return [Scales(scales.reshape(rows, columns), (1, 1))]
        if block is None and not is_exponent and scales.numel() == 1:
            return [Scales(scales.reshape(1, 1), (max(1, rows), max(1, columns)))]
        if len(shape) == 2 and scales.ndim < 2 and (block or not is_exponent):
            blocks = [block] if block else [(1, max(1, columns)), (max(1, rows), 1)]
            grids = [
                (divided_up(rows, height), divided_up(columns, width)) for height, width in blocks
            ]
            return [
                Scales(scales.reshape(grid), one)
                for grid, one in zip(grids, blocks, strict=True)
                if 1 in grid and prod(grid) == scales.numel()
            ]
        if scales.ndim != len(shape) or not shape or scales.shape[:-2] != shape[:-2]:
            return []
        # Each matrix of a stack has its own blocks.
        sizes, counts = (1, *shape)[-2:], (1, *scales.shape)[-2:]
        if block is not None:
            blocks = [block]
        elif is_exponent:
            blocks = [(1, _MX_BLOCK) if forward else (_MX_BLOCK, 1)]
        else:
            blocks = _likely_blocks(sizes, counts)
        return [
            Scales(scales.reshape(matrix_shape(tuple(scales.shape))), (height, width))
            for height, width in blocks
            if (divided_up(sizes[0], height), divided_up(sizes[1], width)) == counts
            and not (len(shape) > 2 and sizes[0] % height)
        ]

    def cropped(self, place: Place) -> "Scales | None":
        """A view of the scales of a rectangle, if its own blocks would be the same ones."""
        if (part := place.rectangle()) is None:
            return None
        spans = _span(*part[:2], self.block[0]), _span(*part[2:], self.block[1])
        if spans[0] is None or spans[1] is None:
            return None
        return Scales(self.grid[spans[0], spans[1]], self.block)

    def owned(self, place: Place) -> Tensor | None:
        """A view of the place's scales, if no other values have them."""
        if place.has_all():
            return self.grid
        if (part := place.rectangle()) is None or (cropped := self.cropped(place)) is None:
            return None
        for (first, count), length, size in zip(
            (part[:2], part[2:]), self.block, place.matrix, strict=True
        ):
            if first % length or ((first + count) % length and first + count != size):
                return None
        return cropped.grid

    def of_each_value(self, place: Place) -> Tensor:
        rows, columns = (
            torch.arange(size, device=self.grid.device) // length
            for size, length in zip(place.matrix, self.block, strict=True)
        )
        is_exponent = self.grid.dtype in EXPONENT_TYPES
        spread = (self.grid.view(torch.uint8) if is_exponent else self.grid)[rows[:, None], columns]
        return spread.contiguous().as_strided(*place.view).contiguous().view(self.grid.dtype)


def as_factors(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def matrix_shape(shape: tuple[int, ...]) -> Pair:
    *leading, columns = shape or (1,)
    return prod(leading), columns


def _likely_blocks(sizes: tuple[int, ...], counts: tuple[int, ...]) -> list[Pair]:
    """FP8's standard length if it fits wherever there are blocks, or else all that might."""
    sides = list(zip(sizes, counts, strict=True))
    heights, widths = (_likely_lengths(size, count) for size, count in sides)
    blocks = list(product(heights, widths))
    usual = tuple(_FP8_BLOCK if 1 < n < size else max(1, size // max(1, n)) for size, n in sides)
    return [block for block in blocks if block == usual] or blocks


def _likely_lengths(size: int, count: int) -> list[int]:
    """An even division, and a power of two that leaves the last block short."""
    if not 1 < count < size:
        return [max(1, size // max(1, count))]
    shortest = divided_up(size, count)
    lengths = {1 << (shortest - 1).bit_length(), *([] if size % count else [shortest])}
    return sorted(length for length in lengths if divided_up(size, length) == count)


def _span(first: int, count: int, length: int) -> slice | None:
    if first % length and first % length + count > length:
        return None
    return slice(first // length, first // length + divided_up(count, length))
