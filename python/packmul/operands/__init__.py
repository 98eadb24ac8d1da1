"""The quantized matrices of training, and their products.

The work is done in operators over plain tensors, so that tracers see one node for each call.
Nothing here records gradients.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from packmul._base.operators import define
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul.devices import is_torch_forced
from packmul.operands import cuda, emulation, kernels
from packmul.operands.operand import Copy, Factors, Matrix, flat, operand_of
from packmul.operands.operand import Operand as Operand
from packmul.operands.schemes import SCALE_RULES, scheme_of


class Kernels(Protocol):
    """What the CPU's kernels, a GPU's and their emulation each do."""

    def finite_amax(self, values: Tensor) -> Tensor: ...

    def quantize(
        self, values: Tensor, copies: Sequence[Copy], rule: str, seed: Tensor | None, first_row: int
    ) -> None: ...

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor: ...

    def multiply(self, factors: Factors, bias: Tensor | None, dtype: torch.dtype) -> Tensor: ...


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
        if amax is None:
            continue
        shape = scheme.scales_shape(rows, columns, direction)
        if amax.dtype != torch.float32 or amax.shape != shape:
            raise Error(
                f"quantize_operand: the magnitudes must be float32 of shape {list(shape)}, not "
                f"{amax.dtype} of shape {list(amax.shape)}."
            )
    if seed is not None and not isinstance(seed, Tensor):
        seed = torch.full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu")
    if seed is not None and (seed.dtype != torch.int64 or seed.ndim):
        raise Error("quantize_operand: a seed is an integer or an int64 scalar.")
    directions = [True] * along_rows + [False] * along_columns
    if scheme.has_one_copy:
        directions, amax_rows = [True], amax_columns if amax_rows is None else amax_rows
    options = scale_rule, seed, first_row, amax_rows, amax_columns, tensor_amax
    parts = torch.ops.packmul.quantize_operand(values.detach(), format, directions, *options)
    copies = _copies(parts, format, values.shape, directions)
    return copies[0] if along_rows else None, copies[-1] if along_columns else None


def multiply(
    a: Matrix,
    b: Matrix,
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
    for other in (b, bias):
        if other is not None and other.device != a.device:
            raise Error(f"multiply: one operand is on {a.device}, and another on {other.device}.")
    options = transpose_a, transpose_b, None if bias is None else bias.detach(), dtype
    product: Tensor = torch.ops.packmul.multiply_operands(*flat(a), *flat(b), *options)
    return product


def _check_matrix(operation: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise Error(f"{operation}: it takes a matrix, not {type(values).__name__}.")
    if values.ndim != 2 or values.dtype not in DTYPES:
        raise Error(
            f"{operation}: it takes a matrix of float32, bfloat16 or float16, not {values.dtype} "
            f"of shape {list(values.shape)}."
        )


def _copies(
    parts: list[Tensor], format: str, shape: Sequence[int], directions: Sequence[bool]
) -> list[Operand]:
    """Of the codes and scales for each direction, and then the tensor scale if there is one."""
    scheme, shared = scheme_of(format), parts[2 * len(directions) :]
    return [
        scheme.operand(parts[2 * index : 2 * index + 2] + shared, shape, along_rows)
        for index, along_rows in enumerate(directions)
    ]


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
    if seed is not None and not seed.is_cpu:
        seed = seed.to(values.device)
    chosen = _kernels_for(values, amax_rows, amax_columns)
    parts = _describe_copies(values, format, directions)
    if scheme_of(format).scaling == "nvfp4":
        parts[-1] = emulation.nvfp4_tensor_scale(chosen.finite_amax(values), tensor_amax)
    least = [amax_rows if along_rows else amax_columns for along_rows in directions]
    copies = zip(_copies(parts, format, values.shape, directions), least, strict=True)
    chosen.quantize(values, list(copies), scale_rule, seed, first_row)
    return parts


def _kernels_for(first: Tensor, *others: Tensor | None) -> Kernels:
    device = first.device
    if is_torch_forced() or any(it is not None and it.device != device for it in others):
        return emulation
    return kernels if first.is_cpu else cuda.kernels_for(device) or emulation


def _describe_copies(
    values: Tensor, format: str, directions: Sequence[bool], *_: object
) -> list[Tensor]:
    scheme = scheme_of(format)
    parts = [it for along_rows in directions for it in scheme.empty_parts(values, along_rows)]
    if scheme.scaling == "nvfp4":
        parts.append(values.new_empty((), dtype=torch.float32))
    return parts


def _dequantize(parts: list[Tensor], element: str, sizes: list[int], dtype: torch.dtype) -> Tensor:
    chosen: Kernels = _kernels_for(*parts) if dtype in DTYPES else emulation
    return chosen.dequantize(operand_of(parts, element, sizes), dtype)


def _describe_values(parts: list[Tensor], _: str, sizes: list[int], dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(sizes[:2], dtype=dtype)


def _factors(*arguments: Any) -> Factors:
    a, b = (operand_of(*it) if it[1] else it[0][0] for it in (arguments[:3], arguments[3:6]))
    return Factors(a, b, *arguments[6:8])


def _multiply(*arguments: Any) -> Tensor:
    chosen = _kernels_for(*arguments[0], *arguments[3], arguments[8])
    return chosen.multiply(_factors(*arguments), *arguments[8:])


def _describe_product(*arguments: Any) -> Tensor:
    return _factors(*arguments).empty_product(arguments[-1])


define(
    "quantize_operand(Tensor values, str format, bool[] directions, str scale_rule, Tensor? seed, "
    "SymInt first_row, Tensor? amax_rows, Tensor? amax_columns, Tensor? tensor_amax) -> Tensor[]",
    _quantize,
    _describe_copies,
)
define(
    "dequantize_operand(Tensor[] parts, str element, SymInt[] sizes, ScalarType dtype) -> Tensor",
    _dequantize,
    _describe_values,
)
define(
    "multiply_operands(Tensor[] a, str a_element, SymInt[] a_sizes, Tensor[] b, str b_element, "
    "SymInt[] b_sizes, bool transpose_a, bool transpose_b, Tensor? bias, ScalarType dtype) "
    "-> Tensor",
    _multiply,
    _describe_product,
)
