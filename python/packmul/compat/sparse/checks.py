"""Refuses arguments that the layers cannot take, and returns the rest in one form."""

import operator
from ctypes import c_float
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import cpu_values
from packmul._native import Error


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor on {value.device}"
    return type(value).__name__


def integer(operation: str, what: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        number = least - 1
    if not least <= number <= most:
        raise Error(f"{operation}: {what} is an integer from {least} to {most}, not {value!r}.")
    return number


def block(operation: str, rows: object, columns: object) -> tuple[int, int]:
    return (
        integer(operation, "row_block_size", rows, 1),
        integer(operation, "col_block_size", columns, 1),
    )


def output_range(operation: str, scale: Any, zero_point: object) -> tuple[float, int]:
    try:
        step = float(scale)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        step = nan
    if not 0 < c_float(step).value < inf:
        raise Error(f"{operation}: the scale is a positive float32 number, not {scale!r}.")
    return step, integer(operation, "the zero point", zero_point, 0, 255)


def weight_scales(operation: str, weight: object) -> Tensor:
    """A copy of a usable weight's scales in float64: one for each row, or a scalar."""
    if not isinstance(weight, Tensor) or weight.dtype != torch.qint8 or not weight.is_cpu:
        raise Error(
            f"{operation}: the weight must be a torch.qint8 tensor on the CPU, not "
            f"{describe(weight)}."
        )
    if weight.ndim != 2:
        raise Error(f"{operation}: the weight must be a matrix, not of shape {list(weight.shape)}.")
    if weight.qscheme() == torch.per_tensor_affine:
        scales = torch.tensor(weight.q_scale(), dtype=torch.float64, device="cpu")
        is_centred = weight.q_zero_point() == 0
    elif weight.qscheme() == torch.per_channel_affine and weight.q_per_channel_axis() == 0:
        scales = weight.q_per_channel_scales().to(torch.float64, copy=True)
        is_centred = not weight.q_per_channel_zero_points().any()
    else:
        raise Error(
            f"{operation}: the weight needs one scale, or one for each row (axis 0), with integer "
            "zero points."
        )
    if not is_centred:
        raise Error(f"{operation}: the weight's zero points must be 0. Quantize it symmetrically.")
    if not (scales.float().isfinite() & (scales >= 0)).all():
        raise Error(f"{operation}: the weight's scales must be finite in float32 and not negative.")
    return scales


def bias(operation: str, values: object, rows: int) -> Tensor | None:
    """A copy in float32."""
    if values is None:
        return None
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise Error(f"{operation}: the bias is a float tensor or None, not {describe(values)}.")
    if values.shape != (rows,):
        raise Error(f"{operation}: the bias must have shape [{rows}], not {list(values.shape)}.")
    return cpu_values(operation, "the bias", values).to(torch.float32, copy=True)
