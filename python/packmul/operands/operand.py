"""A quantized matrix of training, and its form as the arguments of an operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Operand:
    """A quantized matrix, never stored transposed.

    Attributes:
        codes: uint8 of the matrix's shape. e2m1 has two to a byte, the even column in the low half.
        scales: one for each block: E8M0 as uint8, float8_e4m3fn or float32.
        tensor_scale: a float32 scalar that multiplies nvfp4's values.
        element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", or "int8", whose value is code / 64.
        block: the rows and columns that share a scale, at least 1 each. Those at the edges may be
            cut short.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    element: str
    shape: tuple[int, int]
    block: tuple[int, int]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values: Tensor = torch.ops.packmul.dequantize_operand(*flat(self), dtype)
        return values

    def parts(self) -> list[Tensor]:
        return [it for it in (self.codes, self.scales, self.tensor_scale) if it is not None]


Matrix = Operand | Tensor
#: An operand to fill, and the least amax of each of its blocks.
Copy = tuple[Operand, Tensor | None]


class Factors(NamedTuple):
    """Of the product `a @ b`, after either is transposed."""

    a: Matrix
    b: Matrix
    transpose_a: bool
    transpose_b: bool

    def empty_product(self, dtype: torch.dtype) -> Tensor:
        like = self.a.codes if isinstance(self.a, Operand) else self.a
        shape = self.a.shape[self.transpose_a], self.b.shape[not self.transpose_b]
        return like.new_empty(shape, dtype=dtype)

    def oriented(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The two sides' values, ready for `mm`."""
        return a.t() if self.transpose_a else a, b.t() if self.transpose_b else b


def flat(matrix: Matrix) -> tuple[list[Tensor], str, list[int]]:
    """Tensors, element, and shape with block. Floats have no element."""
    if isinstance(matrix, Operand):
        return matrix.parts(), matrix.element, [*matrix.shape, *matrix.block]
    return [matrix.detach()], "", [*matrix.shape]


def operand_of(parts: Sequence[Tensor], element: str, sizes: Sequence[int]) -> Operand:
    """Undoes `flat`."""
    rows, columns, height, width = sizes
    scale = parts[2] if len(parts) > 2 else None
    return Operand(parts[0], parts[1], scale, element, (rows, columns), (height, width))
