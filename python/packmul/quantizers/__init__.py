"""From dense values to packed tensors."""

from math import prod

import torch
from torch import Tensor

from packmul._base.formats import format_info
from packmul._base.tensors import as_numbers, check_dtype, cpu_values
from packmul._native import Error
from packmul._storage import input_scales, tensor_scales
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.blocks import check_shape, matrix_shape
from packmul.devices import cpu
from packmul.quantizers import fine_tunes, gptq, grids
from packmul.quantizers.scale_rules import pack_by_rule
from packmul.tensor import PackedTensor


def quantize(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
    importance: Tensor | None = None,
    hessian: Tensor | None = None,
    input_scale: Tensor | float | None = None,
    scale_rule: str | None = None,
    seed: int | None = None,
) -> PackedTensor:
    """Packs a float32, bfloat16 or float16 tensor in blocks along its last dimension.

    The result has the same shape, dtype and device. A packed weight is quantized anew from its
    values, and stochastically if rounding to nearest would lose its delta or adapters. A 1 x 1
    convolution's blocks run along its input channels. nvfp4 takes a `scale` for the whole tensor if
    its values are too small or too large without.

    Args:
        group_size: how many values of a row share a scale in a grouped format such as "int4": a
            multiple of 16, or -1 for all.
        scaling: in its place, "row", "tensor" or "block" (128 x 128).
        scale_dtype: the type of those scales: torch.float16, torch.bfloat16 or torch.float32.
        importance: the mean square of each input channel, by which its errors count. A stack of
            experts may have a row for each.
        hessian: the mean of `x x^T`, with which later columns make up for the errors of earlier
            ones (GPTQ). Its diagonal is the default importance.
        input_scale: stores `weight * input_scale`, and computes with `x / input_scale`. The
            other two are of x itself all the same.
        scale_rule: rounds as training does, to nearest even. An MX format's scales are rounded
            by "floor" or "ceil", and those of nvfp4 and fp8 to "nearest".
        seed: the same, but rounds the values stochastically.
    """
    has_rule = scale_rule is not None or seed is not None
    if has_rule and (importance is not None or hessian is not None):
        raise Error("quantize: scale_rule and seed leave no choice to an importance or a hessian.")
    info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=scale_dtype)
    values = values_to_pack("quantize", weight)
    matrix, shape = as_matrix(values), Geometry.contiguous(values.shape).without_window().shape
    hessians = None if hessian is None else _checked_hessians(hessian, shape)
    if importance is not None:
        importance = _checked("the importance", importance, shape, shape[-1:])
    elif hessians is not None:
        importance = hessians.diagonal(0, 1, 2)
    additions = None
    if input_scale is not None:
        scale = input_scales.checked("quantize", input_scale, shape[-1])
        matrix, additions = matrix * scale, Additions(input_scale=scale) if len(scale) else None
        importance = None if importance is None else importance / scale / scale
        hessians = None if hessians is None else hessians / scale / scale[:, None]
    tensor_scale = 1.0
    if has_rule:
        packed = pack_by_rule(matrix, info, scale_rule, seed)._storage.readable("quantize")
    else:
        matrix, tensor_scale = tensor_scales.split_off(matrix, info)
        packed = cpu.quantize(matrix, info, importance)
    if hessians is not None and matrix.numel() and grids.has_grids(info):
        packed = gptq.refined(packed, matrix, hessians)
    if tensor_scale != 1:
        packed = packed.scaled(tensor_scale)
    additions = additions and additions.mapped(lambda part: part.to(weight.device))
    storage = Storage.of_weight(packed, additions, weight.device)
    result = PackedTensor._wrap(storage, Geometry.contiguous(values.shape), weight.dtype)
    is_nearest = hessians is None and not has_rule
    return fine_tunes.keeping_changes(weight, result) if is_nearest else result


def values_to_pack(operation: str, weight: Tensor) -> Tensor:
    if not isinstance(weight, Tensor):
        raise Error(f"{operation}: the weight must be a tensor, not {type(weight).__name__}.")
    check_dtype(operation, "the weight", weight.dtype)
    if isinstance(weight, PackedTensor):
        weight = weight.dequantize(torch.float32)
    values = cpu_values(operation, "the weight", weight)
    check_shape(operation, values.shape)
    return values


def as_matrix(values: Tensor) -> Tensor:
    return values.reshape(matrix_shape(values.shape))


def _checked_hessians(hessian: object, shape: tuple[int, ...]) -> Tensor:
    hessians = _checked("the hessian", hessian, shape, shape[-1:] * 2)
    if not hessians.isfinite().all() or (hessians.diagonal(0, 1, 2) < 0).any():
        raise Error("quantize: the hessian must be finite, with a diagonal that is not negative.")
    return hessians


def _checked(what: str, given: object, shape: tuple[int, ...], each: tuple[int, ...]) -> Tensor:
    """A statistic for each matrix of a weight of this shape, or one for all."""
    tensor = as_numbers("quantize", what, given)
    allowed = dict.fromkeys([each, (*shape[:-2], *each)])
    if tensor.is_complex() or tuple(tensor.shape) not in (*allowed, (1, *each)):
        shapes = " or ".join(str(list(it)) for it in allowed)
        raise Error(
            f"quantize: {what} of a weight of shape {list(shape)} is real and of shape {shapes}, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}."
        )
    count = prod(tensor.shape[: -len(each)])
    return tensor.float().reshape(count, *each)
