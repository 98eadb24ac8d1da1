"""Convolutions with a packed weight, and the gradient to their input."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packmul._base.internals import (
    DisableTorchFunctionSubclass,
    are_operators_observed,
    is_any_autocast_enabled,
    suggest_memory_format,
)
from packmul._base.tensors import is_plain
from packmul._storage import operators
from packmul._storage.convolutions import output_shape
from packmul.devices.weight import Window
from packmul.tensor.ops.matmul import check_operand, is_fused
from packmul.tensor.ops.table import implements, intercepts
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten
Sizes = Sequence[int]


def _as_a_layer_calls(axes: int, *args: Any, **kwargs: Any) -> Any:
    """Skips PyTorch's dispatcher, unless the call needs it."""
    if len(args) != 7 or kwargs or are_operators_observed() or is_any_autocast_enabled():
        return NotImplemented
    x, weight, bias, stride, padding, dilation, groups = args
    plain = (x,) if bias is None else (x, bias)
    if not (all(map(is_plain, plain)) and x.ndim == axes + 2):
        return NotImplemented
    if not type(stride) is type(padding) is type(dilation) is tuple:
        return NotImplemented
    with DisableTorchFunctionSubclass():
        if torch.is_grad_enabled() and any(it.requires_grad for it in (weight, *plain)):
            return NotImplemented
        return convolution(x, weight, bias, stride, padding, dilation, False, (), groups)


for _axes, _function in enumerate((F.conv1d, F.conv2d, F.conv3d), start=1):
    intercepts(_function)(partial(_as_a_layer_calls, _axes))


@implements(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    if not isinstance(weight, PackedTensor) or transposed or not is_fused(x, bias):
        return NotImplemented
    window = _window(x, weight, stride, padding, dilation, groups)
    if window is None or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    check_operand("convolution", "the input", x, weight)
    if bias is not None:
        check_operand("convolution", "the bias", bias, weight)
    view = weight._storage, weight._geometry
    return operators.convolution(x, *view, bias, window, _has_channels_last(x))


@implements(aten.convolution_backward.default)
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    needed: Sequence[bool],
) -> Any:
    if not isinstance(weight, PackedTensor) or transposed or needed[1] or not is_fused(gradient, x):
        return NotImplemented
    if (window := _window(x, weight, stride, padding, dilation, groups)) is None:
        return NotImplemented
    check_operand("convolution_backward", "the gradient", gradient, weight)
    of_x, view = None, (weight._storage, weight._geometry)
    if needed[0]:
        last = _has_channels_last(x)
        of_x = operators.transposed_convolution(gradient, *view, x.shape, window, last)
    return of_x, None, gradient.sum([0, *range(2, x.ndim)]) if needed[2] else None


def _window(
    x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Window | None:
    """None if the call is wrong, for which PyTorch has the better words."""
    axes, shape, settings = x.ndim - 2, weight.shape, (stride, padding, dilation)
    if not (1 <= axes == len(shape) - 2 <= 3 and all(len(it) in (1, axes) for it in settings)):
        return None
    if min(*stride, *dilation, groups, *shape) < 1 or min(padding) < 0 or shape[0] % groups:
        return None
    stride, padding, dilation = (list(it) * (axes // len(it)) for it in settings)
    window = Window(shape[2:], stride, padding, dilation, groups)
    sizes = *x.shape[2:], *output_shape(x.shape, shape[0], window)[2:]
    return window if x.shape[1] == shape[1] * groups and all(n > 0 for n in sizes) else None


def _has_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x) is not torch.contiguous_format
