"""Which values each scale of a copy belongs to, in the whole matrix and in any view of it."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._geometry import Geometry, Rectangle
from packmul._native import Error

EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_MX_BLOCK = 32
# Only blocks of these lengths may be cut short: any other would be a guess.
_USUAL_LENGTHS = (128, 32)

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
    def of(scales: Tensor, shape: tuple[int, ...], forward: bool) -> "Scales":
        if (found := Scales.if_fitting(scales, shape, forward)) is None:
            side, wanted = ("fwd", "[out, in / 32]") if forward else ("bwd", "[out / 32, in]")
            raise Error(
                f"PostQuantWeight: scale_{side} is {scales.dtype} {list(scales.shape)}, which does "
                f"not fit a weight of shape {list(shape)}. It is E8M0 of shape {wanted}, or floats "
                "for the tensor, its rows, its columns or its blocks."
            )
        return found

    @staticmethod
    def if_fitting(scales: Tensor, shape: tuple[int, ...], forward: bool) -> "Scales | None":
        rows, columns = matrix_shape(shape)
        is_exponent = scales.dtype in EXPONENT_TYPES
        if not is_exponent and scales.dtype not in _FLOAT_TYPES:
            return None
        if scales.shape == shape:
            return Scales(scales.reshape(rows, columns), (1, 1))
        if not is_exponent and scales.numel() == 1:
            return Scales(scales.reshape(1, 1), (max(1, rows), max(1, columns)))
        if not is_exponent and scales.ndim == 1 and len(shape) == 2:
            # Of a square matrix, those that the copy's product can take out of its sums.
            is_of_rows = len(scales) == rows and (forward or rows != columns)
            scales = scales[:, None] if is_of_rows else scales[None]
        if scales.ndim != len(shape) or not shape or scales.shape[:-2] != shape[:-2]:
            return None
        # Each matrix of a stack has its own blocks.
        sizes, counts = (1, *shape)[-2:], (1, *scales.shape)[-2:]
        if is_exponent:
            height, width = (1, _MX_BLOCK) if forward else (_MX_BLOCK, 1)
        else:
            height, width = _float_block(sizes, counts)
        if (_count(sizes[0], height), _count(sizes[1], width)) != counts:
            return None
        if len(shape) > 2 and sizes[0] % height:
            return None
        return Scales(scales.reshape(matrix_shape(tuple(scales.shape))), (height, width))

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


def _count(size: int, length: int) -> int:
    return -(-size // length)


def _float_block(sizes: tuple[int, ...], counts: tuple[int, ...]) -> Pair:
    """A usual one if it gives these counts, or else an even division. The caller checks that."""
    for usual in (*_USUAL_LENGTHS, None):
        height, width = (
            usual if usual and 1 < count < size else max(1, size // max(1, count))
            for size, count in zip(sizes, counts, strict=True)
        )
        if (_count(sizes[0], height), _count(sizes[1], width)) == counts:
            break
    return height, width


def _span(first: int, count: int, length: int) -> slice | None:
    if first % length and first % length + count > length:
        return None
    return slice(first // length, first // length + _count(count, length))
