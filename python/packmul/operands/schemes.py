"""What each training format is made of: its element, its scales and the shape of its blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._native import CodeType, Error, code_facts
from packmul.operands.operand import Operand, operand_of

SCALE_RULES = ("floor", "ceil")
_TILE = 128


class Element(NamedTuple):
    bits: int
    mantissa_bits: int
    #: Of the smallest normal number, which the subnormal ones share.
    min_exponent: int
    max_exponent: int
    largest: float


ELEMENTS = {it.name: Element(*code_facts(it)) for it in CodeType}


class Scheme(NamedTuple):
    element: str
    #: "mx", "nvfp4", or what a float32 scale covers: "row", "tensor" or "block".
    scaling: str

    @property
    def scale_dtype(self) -> torch.dtype:
        return {"mx": torch.uint8, "nvfp4": torch.float8_e4m3fn}.get(self.scaling, torch.float32)

    @property
    def has_one_copy(self) -> bool:
        """Whether the same blocks serve sums over rows and sums over columns."""
        return self.scaling in ("tensor", "block")

    def block(self, rows: int, columns: int, along_rows: bool) -> tuple[int, int]:
        """A block is never empty, even if the matrix is."""
        rows, columns = rows if rows > 0 else 1, columns if columns > 0 else 1
        if self.scaling == "tensor":
            return rows, columns
        if self.scaling == "block":
            return _TILE, _TILE
        if self.scaling == "row":
            return (1, columns) if along_rows else (rows, 1)
        length = 32 if self.scaling == "mx" else 16
        return (1, length) if along_rows else (length, 1)

    def scales_shape(self, rows: int, columns: int, along_rows: bool) -> tuple[int, int]:
        height, width = self.block(rows, columns, along_rows)
        # A tracer cannot tell that n over n, rounded up, is 1.
        is_one_high = self.scaling == "tensor" or (self.scaling == "row" and not along_rows)
        is_one_wide = self.scaling == "tensor" or (self.scaling == "row" and along_rows)
        return (
            1 if is_one_high and rows > 0 else (rows + height - 1) // height,
            1 if is_one_wide and columns > 0 else (columns + width - 1) // width,
        )

    def operand(self, parts: Sequence[Tensor], shape: Sequence[int], along_rows: bool) -> Operand:
        rows, columns = shape
        return operand_of(parts, self.element, (*shape, *self.block(rows, columns, along_rows)))

    def empty_parts(self, values: Tensor, along_rows: bool) -> list[Tensor]:
        """The codes and the scales for a copy of the matrix."""
        rows, columns = values.shape
        return [
            values.new_empty(rows, code_columns(self.element, columns), dtype=torch.uint8),
            values.new_empty(self.scales_shape(rows, columns, along_rows), dtype=self.scale_dtype),
        ]


SCHEMES = {
    "mxfp8": Scheme("e4m3", "mx"),
    "mxfp8_e5m2": Scheme("e5m2", "mx"),
    "mxfp6": Scheme("e2m3", "mx"),
    "mxfp6_e3m2": Scheme("e3m2", "mx"),
    "mxfp4": Scheme("e2m1", "mx"),
    "mxint8": Scheme("int8", "mx"),
    "nvfp4": Scheme("e2m1", "nvfp4"),
    "fp8": Scheme("e4m3", "row"),
    "fp8_row": Scheme("e4m3", "row"),
    "fp8_tensor": Scheme("e4m3", "tensor"),
    "fp8_block": Scheme("e4m3", "block"),
    "fp8_e5m2": Scheme("e5m2", "row"),
    "fp8_e5m2_row": Scheme("e5m2", "row"),
    "fp8_e5m2_tensor": Scheme("e5m2", "tensor"),
    "fp8_e5m2_block": Scheme("e5m2", "block"),
}


def canonical_name(format: str) -> str:
    """As in `quantize`, a name may spell out the element that it has by default."""
    name = format.lower() if isinstance(format, str) else ""
    name = name.replace("fp8_e4m3", "fp8").replace("fp6_e2m3", "fp6")
    if name not in SCHEMES:
        raise Error(f"{format!r} is no format for training. These are: {', '.join(SCHEMES)}.")
    return name


def scheme_of(format: str) -> Scheme:
    return SCHEMES[canonical_name(format)]


def code_columns(element: str, columns: int) -> int:
    return (columns + 1) // 2 if element == "e2m1" else columns
