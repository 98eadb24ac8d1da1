"""Quantizing, decoding and multiplying operands on the CPU, in the extension.

The extension sees only addresses, so each tensor's size is checked here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from packmul import _native
from packmul._base.tensors import native_matrix, native_vector
from packmul._native import BlockScale, CodeType, Error
from packmul.operands.schemes import code_columns

#: What `quantize` fills: tensors, element, shape with block, and least magnitudes.
Copy = tuple[list[Tensor], str, list[int], Tensor | None]
#: The addresses of codes and scales, the shape, a block's shape, types and the tensor scale.
_Operand = tuple[int, int, int, int, int, int, CodeType, BlockScale, float]

_SCALE_TYPES = {
    torch.uint8: BlockScale.e8m0,
    torch.float8_e4m3fn: BlockScale.e4m3,
    torch.float32: BlockScale.float32,
}


def finite_peak(values: Tensor) -> Tensor:
    values = in_rows(values)
    peak = _native.finite_peak(native_matrix(values), get_num_threads())
    return torch.full((), peak, dtype=torch.float32, device="cpu")


def quantize(
    values: Tensor,
    copies: Sequence[Copy],
    scale_rule: str,
    seed: Tensor | None,
    first_row: int,
) -> None:
    values = in_rows(values)
    least = [None if amax is None else amax.contiguous() for *_, amax in copies]
    wanted = [
        (native_operand(*copy[:3]), 0 if amax is None else amax.data_ptr())
        for copy, amax in zip(copies, least, strict=True)
    ]
    number = None if seed is None else int(seed)
    _native.quantize_operands(
        native_matrix(values), wanted, scale_rule == "ceil", number, first_row, get_num_threads()
    )


def dequantize(parts: list[Tensor], element: str, sizes: list[int], dtype: torch.dtype) -> Tensor:
    parts = [part.contiguous() for part in parts]
    operand = native_operand(parts, element, sizes)
    values = parts[0].new_empty(sizes[:2], dtype=dtype)
    _native.dequantize_operand(operand, native_matrix(values), get_num_threads())
    return values


def multiply(product: Tensor, *arguments: Any) -> Tensor:
    """Fills `product`. The arguments are the operator's."""
    a, a_element, a_sizes, b, b_element, b_sizes, transpose_a, transpose_b, bias, _ = arguments
    a = [part.contiguous() for part in a] if a_element else a
    b = [part.contiguous() for part in b] if b_element else b
    _native.multiply_operands(
        native_operand(a, a_element, a_sizes) if a_element else native_matrix(a[0]),
        transpose_a,
        native_operand(b, b_element, b_sizes) if b_element else native_matrix(b[0]),
        transpose_b,
        None if bias is None else native_vector(bias := bias.float()),
        native_matrix(product),
        get_num_threads(),
    )
    return product


def in_rows(values: Tensor) -> Tensor:
    """PyTorch transposes in blocks, which beats gathering each row."""
    return values if values.stride(1) == 1 else values.contiguous()


def native_operand(parts: list[Tensor], element: str, sizes: list[int]) -> _Operand:
    codes, scales, *tensor_scale = parts
    rows, columns, height, width = sizes
    if element not in CodeType.__members__ or min(height, width) < 1:
        raise Error(f"There is no operand of {element!r} in blocks of {height} x {width}.")
    shapes = (rows, code_columns(element, columns)), (-(-rows // height), -(-columns // width))
    is_typed = codes.dtype == torch.uint8 and scales.dtype in _SCALE_TYPES
    if (codes.shape, scales.shape) != shapes or not is_typed:
        raise Error(
            f"A {rows} x {columns} operand in blocks of {height} x {width} has uint8 codes of "
            f"shape {list(shapes[0])} and uint8, float8_e4m3fn or float32 scales of shape "
            f"{list(shapes[1])}, not {codes.dtype} {list(codes.shape)} and {scales.dtype} "
            f"{list(scales.shape)}."
        )
    types = CodeType[element], _SCALE_TYPES[scales.dtype]
    scale = float(tensor_scale[0]) if tensor_scale else 1.0
    return codes.data_ptr(), scales.data_ptr(), rows, columns, height, width, *types, scale
