"""The integers behind an int8 or sparse_int8 weight, and its product with uint8 activations."""

import operator
from math import inf

import torch
from torch import Tensor

from packmul._base.tensors import check_dtype, mixed_devices_error
from packmul._native import Error
from packmul._storage import products
from packmul._storage.families import RowScales
from packmul._storage.operators import can_use_kernels
from packmul._storage.storage import Storage
from packmul.tensor import PackedTensor


def uint8_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: float,
    input_zero_point: int = 0,
    output_scale: float | None = None,
    output_zero_point: int = 0,
    relu: bool = False,
) -> Tensor:
    """`linear` on codes that stand for `(input - input_zero_point) * input_scale`.

    The integer sums are exact, whatever `packmul.precision` says.

    Args:
        input: a plain torch.uint8 tensor of any rank.
        weight: a matrix in `int8` or `sparse_int8`.
        bias: a float for each output.
        output_scale, output_zero_point: round the result to uint8 codes of this kind. Without a
            scale, the result is float32.
        relu: clamps the result at zero.
    """
    if not torch.compiler.is_dynamo_compiling():
        _check_operands(input, weight, bias)
    numbers = (
        _scale("input", input_scale),
        _zero_point("input", input_zero_point),
        None if output_scale is None else _scale("output", output_scale),
        _zero_point("output", output_zero_point),
        bool(relu),
    )
    assert isinstance(weight, PackedTensor)
    if not torch.compiler.is_compiling() and can_use_kernels(weight._storage, input, bias):
        return products.uint8_linear(weight._storage, weight._geometry, input, bias, *numbers)
    result: Tensor = torch.ops.packmul.uint8_linear_of(weight, input, bias, *numbers)
    return result


def int8_codes(weight: Tensor) -> tuple[Tensor, Tensor]:
    """An int8 or sparse_int8 weight's codes as torch.int8, and a float32 scale for each row."""
    storage = _int8_storage("int8_codes", weight)
    assert isinstance(weight, PackedTensor)
    rows = storage.blocks("int8_codes", weight._geometry.without_window())
    if rows is None:
        raise Error("int8_codes: this view's rows are not the weight's. Is it transposed?")
    codes, scales = RowScales.split(rows)
    codes = codes.view(torch.int8).view(weight.shape)
    return codes.to(weight.device), (scales[..., 0] * storage.scale).to(weight.device)


def has_int8_codes(weight: Tensor) -> bool:
    """Whether `int8_codes` takes it."""
    if not isinstance(weight, PackedTensor) or weight._storage.additions is not None:
        return False
    storage, view = weight._storage, weight._geometry.without_window()
    return storage.format.has_row_scales and storage.has_rows_of_blocks(view)


def _int8_storage(operation: str, weight: object) -> Storage:
    if not isinstance(weight, PackedTensor) or not weight._storage.format.has_row_scales:
        kind = weight.format if isinstance(weight, PackedTensor) else type(weight).__name__
        raise Error(f"{operation}: the weight must be packed in int8 or sparse_int8, not {kind}.")
    if weight._storage.additions is not None:
        raise Error(
            f"{operation}: codes cannot hold this weight's input scale, input order, delta or "
            "adapters. Quantize it again."
        )
    return weight._storage


def _check_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _int8_storage("uint8_linear", weight)
    if weight.ndim != 2:
        raise Error(f"uint8_linear: the weight must be a matrix, not {list(weight.shape)}.")
    if not isinstance(x, Tensor) or x.dtype != torch.uint8:
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise Error(f"uint8_linear: the input must be a torch.uint8 tensor, not {kind}.")
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise Error(
            f"uint8_linear: the weight is {outputs} x {inputs}, so the input's last size must be "
            f"{inputs}, but its shape is {list(x.shape)}."
        )
    if bias is not None:
        if not isinstance(bias, Tensor) or bias.shape != (outputs,):
            raise Error(f"uint8_linear: the bias must be a tensor of shape [{outputs}].")
        check_dtype("uint8_linear", "the bias", bias.dtype)
    for what, operand in (("the input", x), ("the bias", bias)):
        if operand is not None and operand.device != weight.device:
            raise mixed_devices_error("uint8_linear", what, operand.device, weight.device)


def _scale(side: str, given: float) -> float:
    try:
        if 0 < (scale := float(given)) < inf:
            return scale
    except (TypeError, ValueError, RuntimeError):
        pass
    raise Error(f"uint8_linear: the {side} scale must be finite and above 0, not {given!r}.")


def _zero_point(side: str, given: int) -> int:
    try:
        if 0 <= (code := operator.index(given)) <= 255:
            return code
    except TypeError:
        pass
    raise Error(f"uint8_linear: the {side} zero point must be 0 to 255, not {given!r}.")
