"""A convolution whose window is one pixel is a product with the channels of each pixel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul._base.internals import suggest_memory_format
from packmul._storage import operators
from packmul._storage.geometry import Geometry
from packmul.tensor.ops.matmul import check_operand, is_fused
from packmul.tensor.ops.table import implements
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten
Sizes = Sequence[int]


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
    if not isinstance(weight, PackedTensor) or transposed or groups != 1 or not is_fused(x, bias):
        return NotImplemented
    if not _fits(x, weight, stride, padding) or (
        bias is not None and bias.shape != weight.shape[:1]
    ):
        return NotImplemented
    check_operand("convolution", "the input", x, weight)
    pixels = torch.constant_pad_nd(x, _margins(x, padding)) if any(padding) else x
    y = _mix_channels(pixels[_samples(x, stride)], weight, weight._geometry.without_window(), bias)
    return y.contiguous(memory_format=suggest_memory_format(x))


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
    if not isinstance(weight, PackedTensor) or transposed or groups != 1 or needed[1]:
        return NotImplemented
    if not is_fused(gradient, x) or not _fits(x, weight, stride, padding):
        return NotImplemented
    of_x = None
    if needed[0]:
        of_x = _mix_channels(gradient, weight, weight._geometry.without_window().transposed(), None)
        if any(padding) or max(stride) > 1:
            margins = _margins(x, padding)
            padded = torch.constant_pad_nd(torch.zeros_like(x), margins)
            padded = _scattered(padded, of_x, _per_axis(x, stride))
            of_x = torch.constant_pad_nd(padded, [-margin for margin in margins])
        of_x = of_x.contiguous(memory_format=suggest_memory_format(x))
    return of_x, None, gradient.sum([0, *range(2, x.ndim)]) if needed[2] else None


def _fits(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> bool:
    """PyTorch has the better words for what is wrong with the other calls."""
    return (
        x.ndim == weight.ndim > 2
        and x.shape[1] == weight.shape[1]
        and all(size == 1 for size in weight.shape[2:])
        and all(len(sizes) in (1, x.ndim - 2) for sizes in (stride, padding))
        and min(stride) > 0
        and min(padding) >= 0
    )


def _mix_channels(x: Tensor, weight: PackedTensor, matrix: Geometry, bias: Tensor | None) -> Tensor:
    rows = x.movedim(1, -1).contiguous()
    return operators.linear(rows, weight._storage, matrix, bias).movedim(-1, 1)


def _per_axis(x: Tensor, sizes: Sizes) -> list[int]:
    return list(sizes) * (x.ndim - 2) if len(sizes) == 1 else list(sizes)


def _margins(x: Tensor, padding: Sizes) -> list[int]:
    return [margin for margin in reversed(_per_axis(x, padding)) for _ in range(2)]


def _samples(x: Tensor, stride: Sizes) -> tuple[Any, ...]:
    return (..., *(slice(None, None, step) for step in _per_axis(x, stride)))


def _scattered(zeros: Tensor, values: Tensor, steps: list[int]) -> Tensor:
    """The values at every step-th place of the last axes. Traced graphs take no writes."""
    if not steps:
        return values
    axis, step = zeros.ndim - len(steps), steps[0]
    inner = _scattered(aten.slice(zeros, axis, None, None, step), values, steps[1:])
    return torch.slice_scatter(zeros, inner, axis, step=step)
