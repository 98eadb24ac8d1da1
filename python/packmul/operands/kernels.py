"""Quantizing, decoding and multiplying operands on the CPU, in the extension.

The extension sees only addresses, so each tensor's size is checked here.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, get_num_threads

from packmul import _native
from packmul._base.tensors import native_matrix, native_vector
from packmul._native import BlockScale, CodeType, Error
from packmul.operands.operand import Copy, Factors, Operand
from packmul.operands.schemes import code_columns

#: The addresses of codes and scales, the shape, a block's shape, types and the tensor scale.
_Operand = tuple[int, int, int, int, int, int, CodeType, BlockScale, float]

_SCALE_TYPES = {
    torch.uint8: BlockScale.e8m0,
    torch.float8_e4m3fn: BlockScale.e4m3,
    torch.float32: BlockScale.float32,
}


def finite_amax(values: Tensor) -> Tensor:
    values = in_rows(values)
    amax = _native.finite_peak(native_matrix(values), get_num_threads())
    return torch.full((), amax, dtype=torch.float32, device="cpu")


def quantize(
    values: Tensor, copies: Sequence[Copy], rule: str, seed: Tensor | None, first_row: int
) -> None:
    values = in_rows(values)
    copies = [(copy, None if amax is None else amax.contiguous()) for copy, amax in copies]
    wanted = [(native_operand(copy), address(amax)) for copy, amax in copies]
    number = None if seed is None else int(seed)
    _native.quantize_operands(
        native_matrix(values), wanted, rule == "ceil", number, first_row, get_num_threads()
    )


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    operand = contiguous(operand)
    native, values = native_operand(operand), operand.codes.new_empty(operand.shape, dtype=dtype)
    _native.dequantize_operand(native, native_matrix(values), get_num_threads())
    return values


def multiply(factors: Factors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    a, b = (contiguous(it) if isinstance(it, Operand) else it for it in (factors.a, factors.b))
    product = factors.empty_product(dtype)
    _native.multiply_operands(
        native_operand(a) if isinstance(a, Operand) else native_matrix(a),
        factors.transpose_a,
        native_operand(b) if isinstance(b, Operand) else native_matrix(b),
        factors.transpose_b,
        None if bias is None else native_vector(bias := bias.float()),
        native_matrix(product),
        get_num_threads(),
    )
    return product


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def contiguous(operand: Operand) -> Operand:
    if operand.codes.is_contiguous() and operand.scales.is_contiguous():
        return operand
    return replace(operand, codes=operand.codes.contiguous(), scales=operand.scales.contiguous())


def in_rows(values: Tensor) -> Tensor:
    """PyTorch transposes in blocks, which beats gathering each row."""
    return values if values.stride(1) == 1 else values.contiguous()


def native_operand(operand: Operand, *, reads_scale: bool = True) -> _Operand:
    """A GPU's tensor scale is not read, which would wait for the device."""
    codes, scales, element = operand.codes, operand.scales, operand.element
    (rows, columns), (height, width) = operand.shape, operand.block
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
    scale = float(operand.tensor_scale) if reads_scale and operand.tensor_scale is not None else 1.0
    return codes.data_ptr(), scales.data_ptr(), rows, columns, height, width, *types, scale
