"""Where a tensor's elements lie in the stored matrix.

A packed tensor has sizes, strides and an offset like any other. They count the stored matrix's
values in row order, so PyTorch's own rules give every view. The kernels take rectangles only.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, cast

import torch

# As many as the longest block has values. Each costs a call of the kernels.
_MOST_ROW_SETS = 256


class Rectangle(NamedTuple):
    first_row: int
    rows: int
    first_column: int
    columns: int


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        """In a traced graph, any of its numbers may be symbolic."""
        return Geometry(tuple(tensor.shape), tensor.stride(), cast(int, tensor.storage_offset()))

    @staticmethod
    def of_numbers(numbers: Sequence[int]) -> "Geometry":
        rank = len(numbers) // 2
        return Geometry(tuple(numbers[:rank]), tuple(numbers[rank:-1]), numbers[-1])

    def numbers(self) -> list[int]:
        return [*self.shape, *self.strides, self.offset]

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "Geometry":
        strides = (prod(max(1, size) for size in shape[dim + 1 :]) for dim in range(len(shape)))
        return Geometry(tuple(shape), tuple(strides), 0)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    def transposed(self) -> "Geometry":
        return Geometry(self.shape[::-1], self.strides[::-1], self.offset)

    def swapped(self) -> "Geometry":
        """With the last two dimensions transposed."""
        last = len(self.shape) - 1
        return self.permuted([*range(last - 1), last, last - 1])

    def permuted(self, order: Sequence[int]) -> "Geometry":
        shape, strides = (tuple(sizes[dim] for dim in order) for sizes in self[:2])
        return Geometry(shape, strides, self.offset)

    def without_window(self) -> "Geometry":
        """A 1 x 1 convolution's weight as a matrix. Any other stays as it is."""
        is_pointwise = len(self.shape) > 2 and prod(self.shape[2:]) == 1
        return self.permuted([0, 1]) if is_pointwise else self

    def filters(self) -> "Geometry | None":
        """A convolution's weight as a matrix with a row for each output, if it is one."""
        if len((matrix := self.without_window()).shape) == 2:
            return matrix
        rows = self.shape[0], prod(self.shape[1:])
        return (
            Geometry(rows, (self.strides[0], 1), self.offset) if self.selected(0).is_run() else None
        )

    def memory_order(self) -> list[int]:
        """The dimensions from the outermost to the innermost."""
        if self.is_run():
            return list(range(len(self.shape)))
        return sorted(range(len(self.shape)), key=lambda d: (self.shape[d] > 1, -self.strides[d]))

    def selected(self, index: int) -> "Geometry":
        """One place of the first dimension."""
        return Geometry(self.shape[1:], self.strides[1:], self.offset + index * self.strides[0])

    def in_bytes(self, size: int) -> "Geometry":
        """The place of elements that have `size` bytes, with a last dimension for those."""
        strides = (stride * size for stride in self.strides)
        return Geometry((*self.shape, size), (*strides, 1), self.offset * size)

    def narrowed(self, first: int, count: int) -> "Geometry":
        """A range of the first dimension."""
        offset = self.offset + first * self.strides[0]
        return Geometry((count, *self.shape[1:]), self.strides, offset)

    def is_run(self) -> bool:
        """Whether the elements follow one another without gaps."""
        steps = zip(self.shape, self.strides, Geometry.contiguous(self.shape).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def is_transposed(self) -> bool:
        """Whether the blocks run along the last dimension but one."""
        shape, strides, _ = self
        return len(shape) > 1 and strides[-2] == 1 and strides[-1] != 1 and shape[-1] > 1

    def in_blocks(self, block: int) -> "Geometry | None":
        """The same place counted in blocks, if each row is a run of whole blocks."""
        *leading, columns = self.shape or (1,)
        steps = zip(leading, self.strides[:-1], strict=True)
        strides = [stride if size > 1 else 0 for size, stride in steps]
        if columns > 1 and self.strides[-1] != 1:
            return None
        if any(count % block for count in (columns, self.offset, *strides)):
            return None
        shape = (*leading, columns // block)
        return Geometry(shape, (*(step // block for step in strides), 1), self.offset // block)

    def in_rows(self, row_length: int) -> "Geometry | None":
        """The stored row of each of the tensor's, if all take the same columns."""
        *leading, columns = self.shape or (1,)
        if self.in_blocks(1) is None or self.offset % max(1, row_length) + columns > row_length:
            return None
        steps = zip(leading, self.strides[:-1], strict=True)
        strides = [divmod(stride if size > 1 else 0, max(1, row_length)) for size, stride in steps]
        if any(rest for _, rest in strides):
            return None
        first_row = self.offset // max(1, row_length)
        return Geometry(tuple(leading), tuple(rows for rows, _ in strides), first_row)

    def end(self) -> int:
        """One past the last element's place."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    def rectangle(self, row_length: int) -> Rectangle | None:
        """The rectangle that equals the tensor with its leading dimensions merged, if one does."""
        *leading, columns = self.shape or (1,)
        if 0 in self.shape:
            return Rectangle(0, 0, 0, columns) if columns <= row_length and 0 in leading else None
        first_row, first_column = divmod(self.offset, row_length)
        if first_column + columns > row_length or (columns > 1 and self.strides[-1] != 1):
            return None
        rows = 1
        for size, stride in zip(reversed(leading), reversed(self.strides[:-1]), strict=True):
            if size > 1 and stride != rows * row_length:
                return None
            rows *= size
        return Rectangle(first_row, rows, first_column, columns)

    def crop(self, row_length: int, block: int) -> tuple[Rectangle, "Geometry"]:
        """A rectangle of whole blocks around the tensor, and the tensor's geometry within it.

        A row's last block may be short.
        """
        if 0 in self.shape:
            return Rectangle(0, 0, 0, row_length), self._replace(offset=0)
        if (inner := self.rectangle(row_length)) is not None:
            margin = inner.first_column % block
            first = inner.first_column - margin
            width = min(-(-(margin + inner.columns) // block) * block, row_length - first)
            outer = inner._replace(first_column=first, columns=width)
            strides = Geometry.contiguous((*self.shape[:-1], width)).strides[: len(self.shape)]
            return outer, Geometry(self.shape, strides, margin)
        if self.transposed().rectangle(row_length) is not None:
            outer, geometry = self.transposed().crop(row_length, block)
            return outer, geometry.transposed()
        first_row, offset = divmod(self.offset, row_length)
        rows = -(-self.end() // row_length) - first_row
        return Rectangle(first_row, rows, 0, row_length), self._replace(offset=offset)


@lru_cache(maxsize=4096)
def row_sets(matrix: Geometry, row_length: int) -> tuple[Rectangle, ...]:
    """The n rectangles of which the i-th equals `matrix[i::n]`, or none if there are none.

    There are several where a stored row holds several of the matrix's rows side by side.
    """
    if matrix.shape[1] == 0:  # such rows need not lie anywhere
        return ()
    if (rectangle := matrix.rectangle(row_length)) is not None:
        return (rectangle,)
    (rows, columns), (stride, column_stride), offset = matrix
    if stride == 0 or row_length % stride or offset % stride + columns > stride:
        return ()
    count = min(rows, row_length // stride)
    if count > _MOST_ROW_SETS or (columns > 1 and column_stride != 1):
        return ()
    starts = [divmod(offset + i * stride, row_length) for i in range(count)]
    return tuple(
        Rectangle(row, len(range(i, rows, count)), column, columns)
        for i, (row, column) in enumerate(starts)
    )
