"""The quantized matrices of training, and their products.

The work is done in operators over plain tensors, so that tracers see one node for each call.
Nothing here records gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from packmul._base.internals import DisableAutocast
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul.devices import is_torch_forced
from packmul.devices.arithmetic import has_quick_bfloat16
from packmul.operands import cuda, emulation, kernels, tensor_cores
from packmul.operands.schemes import SCALE_RULES, Scheme, code_columns, scheme_of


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

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values: Tensor = torch.ops.packmul.dequantize_operand(*_flat(self), dtype)
        return values


def quantize_operand(
    values: Tensor,
    format: str,
    *,
    along_rows: bool = True,
    along_columns: bool = False,
    scale_rule: str = "floor",
    seed: Tensor | int | None = None,
    first_row: int = 0,
    amax_rows: Tensor | None = None,
    amax_columns: Tensor | None = None,
    tensor_amax: Tensor | None = None,
) -> tuple[Operand | None, Operand | None]:
    """A matrix's copy with blocks along each row, and its copy with blocks down each column.

    The first is for a product that sums over columns, the second for one that sums over rows. A
    block with NaN or Inf decodes to all NaN.

    Args:
        scale_rule: how MX scales are rounded: "floor", or "ceil", with which nothing clips.
        seed: rounds stochastically, rather than to nearest even. A tensor is an int64 scalar.
        first_row: where `values` starts in a larger matrix. It only shifts the random numbers.
        amax_rows, amax_columns: float32 in the shape of that copy's scales. Each block is scaled
            as if it also held this magnitude.
        tensor_amax: the same for nvfp4's tensor scale.
    """
    scheme = scheme_of(format)
    _check_matrix("quantize_operand", values)
    if scale_rule not in SCALE_RULES:
        raise Error(f"quantize_operand: scale_rule is 'floor' or 'ceil', not {scale_rule!r}.")
    if not (along_rows or along_columns):
        return None, None
    rows, columns = values.shape
    for amax, direction in ((amax_rows, True), (amax_columns, False)):
        if amax is not None:
            _check_amax(amax, scheme.scales_shape(rows, columns, direction))
    if seed is not None and not isinstance(seed, Tensor):
        seed = torch.full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu")
    if seed is not None and (seed.dtype != torch.int64 or seed.ndim):
        raise Error("quantize_operand: a seed is an integer or an int64 scalar.")
    directions = [True] * along_rows + [False] * along_columns
    if scheme.has_one_copy:
        directions, amax_rows = [True], amax_columns if amax_rows is None else amax_rows
    parts = torch.ops.packmul.quantize_operand(
        values.detach(),
        format,
        directions,
        scale_rule,
        seed,
        first_row,
        amax_rows,
        amax_columns,
        tensor_amax,
    )
    copies = [
        Operand(
            parts[2 * index],
            parts[2 * index + 1],
            parts[-1] if scheme.scaling == "nvfp4" else None,
            scheme.element,
            (rows, columns),
            scheme.block(rows, columns, direction),
        )
        for index, direction in enumerate(directions)
    ]
    return copies[0] if along_rows else None, copies[-1] if along_columns else None


def multiply(
    a: Operand | Tensor,
    b: Operand | Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`a @ b + bias`, with either transposed, summed in float32 whatever `precision` says."""
    for factor in (a, b):
        if not isinstance(factor, Operand):
            _check_matrix("multiply", factor)
    rows, depth = (a.shape[1], a.shape[0]) if transpose_a else a.shape
    depth_of_b, columns = (b.shape[1], b.shape[0]) if transpose_b else b.shape
    if depth != depth_of_b:
        raise Error(f"multiply: {rows} x {depth} and {depth_of_b} x {columns} do not fit.")
    if bias is not None and bias.shape != (columns,):
        raise Error(f"multiply: the bias needs the shape [{columns}], not {list(bias.shape)}.")
    if dtype not in DTYPES:
        raise Error(f"multiply: the result is float32, bfloat16 or float16, not {dtype}.")
    device = _device_of(a)
    for other in (b, bias):
        if other is not None and _device_of(other) != device:
            raise Error(
                f"multiply: one operand is on {device}, and another on {_device_of(other)}."
            )
    product: Tensor = torch.ops.packmul.multiply_operands(
        *_flat(a),
        *_flat(b),
        transpose_a,
        transpose_b,
        None if bias is None else bias.detach(),
        dtype,
    )
    return product


def _device_of(matrix: Operand | Tensor) -> torch.device:
    return matrix.codes.device if isinstance(matrix, Operand) else matrix.device


def _check_matrix(operation: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise Error(f"{operation}: it takes a matrix, not {type(values).__name__}.")
    if values.ndim != 2 or values.dtype not in DTYPES:
        raise Error(
            f"{operation}: it takes a matrix of float32, bfloat16 or float16, not {values.dtype} "
            f"of shape {list(values.shape)}."
        )


def _check_amax(amax: Tensor, shape: tuple[int, int]) -> None:
    if amax.dtype != torch.float32 or amax.shape != shape:
        raise Error(
            f"quantize_operand: the magnitudes must be float32 of shape {list(shape)}, not "
            f"{amax.dtype} of shape {list(amax.shape)}."
        )


def _flat(matrix: Operand | Tensor) -> tuple[list[Tensor], str, list[int]]:
    """As the operators take it: tensors, element, and shape with block. Floats have no element."""
    if not isinstance(matrix, Operand):
        return [matrix.detach()], "", [*matrix.shape]
    scale = [] if matrix.tensor_scale is None else [matrix.tensor_scale]
    return [matrix.codes, matrix.scales, *scale], matrix.element, [*matrix.shape, *matrix.block]


def _quantize(
    values: Tensor,
    format: str,
    directions: Sequence[bool],
    scale_rule: str,
    seed: Tensor | None,
    first_row: int,
    amax_rows: Tensor | None,
    amax_columns: Tensor | None,
    tensor_amax: Tensor | None,
) -> list[Tensor]:
    """Codes and scales for each direction, then the tensor scale if there is one."""
    scheme = scheme_of(format)
    if seed is not None and not seed.is_cpu:
        seed = seed.to(values.device)
    native = _kernels_for(values, amax_rows, amax_columns)
    scale = None
    if scheme.scaling == "nvfp4":
        peak = (native or emulation).finite_peak(values)
        scale = emulation.nvfp4_tensor_scale(peak, tensor_amax)
    shared = [] if scale is None else [scale]
    least = [amax_rows if along_rows else amax_columns for along_rows in directions]
    if native is None:
        made = (
            emulation.quantize(values, scheme, along_rows, scale_rule, seed, first_row, amax, scale)
            for along_rows, amax in zip(directions, least, strict=True)
        )
        return [*chain.from_iterable(made), *shared]
    parts = _describe_copies(values, format, directions)[: 2 * len(directions)]
    rows, columns = values.shape
    copies = [
        (
            [*parts[2 * index : 2 * index + 2], *shared],
            scheme.element,
            [rows, columns, *scheme.block(rows, columns, along_rows)],
            least[index],
        )
        for index, along_rows in enumerate(directions)
    ]
    native.quantize(values, copies, scale_rule, seed, first_row)
    return [*parts, *shared]


def _kernels_for(first: Tensor, *others: Tensor | None) -> Any:
    """The CPU's or a GPU's, or None where PyTorch's operators do the work."""
    device = first.device
    if is_torch_forced() or any(it is not None and it.device != device for it in others):
        return None
    return kernels if first.is_cpu else cuda.kernels_for(device)


def _describe_copies(
    values: Tensor, format: str, directions: Sequence[bool], *_: object
) -> list[Tensor]:
    scheme: Scheme = scheme_of(format)
    rows, columns = values.shape
    parts = []
    for along_rows in directions:
        shape = scheme.scales_shape(rows, columns, along_rows)
        parts += [
            values.new_empty(rows, code_columns(scheme.element, columns), dtype=torch.uint8),
            values.new_empty(shape, dtype=scheme.scale_dtype),
        ]
    if scheme.scaling == "nvfp4":
        parts.append(values.new_empty((), dtype=torch.float32))
    return parts


def _dequantize(
    parts: list[Tensor], element: str, sizes: list[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    if not element:
        return parts[0].to(dtype)
    if dtype in DTYPES and (native := _kernels_for(*parts)):
        return cast(Tensor, native.dequantize(parts, element, sizes, dtype))
    rows, columns, height, width = sizes
    scale = parts[2] if len(parts) > 2 else None
    values = emulation.dequantize(
        parts[0], parts[1], scale, element, (rows, columns), (height, width)
    )
    return values.to(dtype)


def _describe_values(parts: list[Tensor], _: str, sizes: list[int], dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(sizes[:2], dtype=dtype)


def _multiply(*arguments: Any) -> Tensor:
    native = _kernels_for(*arguments[0], *arguments[3], arguments[8])
    if native is kernels:
        return kernels.multiply(_describe_product(*arguments), *arguments)
    transpose_a, transpose_b, bias, dtype = arguments[6:]
    with DisableAutocast():
        product = None
        if native is not None and has_quick_bfloat16(native.card.device):
            product = tensor_cores.multiply(native, *arguments[:8])
        if product is None:
            a, b = _dequantize(*arguments[:3]), _dequantize(*arguments[3:6])
            product = (a.t() if transpose_a else a) @ (b.t() if transpose_b else b)
    if bias is not None:
        product += bias
    return product.to(dtype)


def _describe_product(*arguments: Any) -> Tensor:
    a, _, a_sizes, _, _, b_sizes, transpose_a, transpose_b, _, dtype = arguments
    product: Tensor = a[0].new_empty(a_sizes[transpose_a], b_sizes[not transpose_b], dtype=dtype)
    return product


_library = torch.library.Library("packmul", "FRAGMENT")


def _define(schema: str, run: Callable[..., object], describe: Callable[..., object]) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"packmul::{name}", describe, lib=_library)


_define(
    "quantize_operand(Tensor values, str format, bool[] directions, str scale_rule, Tensor? seed, "
    "SymInt first_row, Tensor? amax_rows, Tensor? amax_columns, Tensor? tensor_amax) -> Tensor[]",
    _quantize,
    _describe_copies,
)
_define(
    "dequantize_operand(Tensor[] parts, str element, SymInt[] sizes, ScalarType dtype) -> Tensor",
    _dequantize,
    _describe_values,
)
_define(
    "multiply_operands(Tensor[] a, str a_element, SymInt[] a_sizes, Tensor[] b, str b_element, "
    "SymInt[] b_sizes, bool transpose_a, bool transpose_b, Tensor? bias, ScalarType dtype) "
    "-> Tensor",
    _multiply,
    _describe_product,
)
