"""Convolutions of plain tensors with any view of a storage that has values."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from packmul._base.fallbacks import report_fallback
from packmul._native import backend
from packmul._storage import products
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.devices import cpu
from packmul.devices.weight import Window

aten = torch.ops.aten
# Blocks that span the filters of so small a weight may lie in strips, which no kernel takes.
_MOST_SMALL_VALUES = 1 << 20
# Each product gathers and rounds all patches. With at most so many outputs that costs more than it
# saves over PyTorch's convolution, unless there are too few pixels to repay decoding the weight.
_MOST_NARROW_OUTPUTS, _MOST_NARROW_IN_BFLOAT16 = 64, 127
_FEW_PIXELS = 256


def output_shape(shape: Sequence[int], outputs: int, window: Window) -> list[int]:
    """For an input of this shape. A size is 0 or less where the window does not fit."""
    axes = zip(shape[2:], *window[:4], strict=True)
    sizes = ((n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes)
    return [shape[0], outputs, *sizes]


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return formats.get(rank, torch.contiguous_format)


def empty_images(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def cpu_filters(storage: Storage, view: Geometry) -> list[Any]:
    """What the CPU's kernel takes, if anything."""
    if storage.kernels is not cpu or (matrix := view.filters()) is None:
        return []
    parts, is_transposed = storage.operands("convolution", matrix)
    return [] if is_transposed else parts


def convolution(
    x: Tensor,
    storage: Storage,
    view: Geometry,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
) -> Tensor:
    filters, shape = cpu_filters(storage, view), output_shape(x.shape, view.shape[0], window)
    if filters and not _is_narrow(filters, window, shape, x):
        cpu.convolution(x, filters, window, y := empty_images(x, shape, channels_last), bias)
        return y
    if _is_linear(window):
        pixels = torch.constant_pad_nd(x, _margins(window)) if any(window.padding) else x
        y = _mix_channels(pixels[_samples(window)], storage, view.without_window(), bias)
    else:
        weight = _decoded(storage, view, x, is_chosen=bool(filters))
        bias = None if bias is None else bias.to(weight.dtype)
        y = aten.convolution(x.to(weight.dtype), weight, bias, *_settings(window)).to(x.dtype)
    return y.contiguous(memory_format=memory_format(y.ndim, channels_last))


def transposed_convolution(
    x: Tensor,
    storage: Storage,
    view: Geometry,
    shape: Sequence[int],
    window: Window,
    channels_last: bool,
) -> Tensor:
    """The gradient to a convolution's input of this shape, from that of its output."""
    filters, y = cpu_filters(storage, view), empty_images(x, shape, channels_last)
    if filters and not _is_narrow(filters, window, x.shape, x):
        cpu.transposed_convolution(x, filters, window, y)
        return y
    if _is_linear(window):
        padded = torch.constant_pad_nd(y.zero_(), _margins(window))
        mixed = _mix_channels(x, storage, view.without_window().transposed(), None)
        padded[_samples(window)].copy_(mixed)
        return y.copy_(torch.constant_pad_nd(padded, [-margin for margin in _margins(window)]))
    weight = _decoded(storage, view, x, is_chosen=bool(filters))
    operands = x.to(weight.dtype), y.to(weight.dtype), weight, None
    return y.copy_(
        aten.convolution_backward(*operands, *_settings(window), [True, False, False])[0]
    )


def _is_narrow(filters: list[Any], window: Window, output: Sequence[int], x: Tensor) -> bool:
    most = _MOST_NARROW_IN_BFLOAT16 if _dense_type(x) is torch.bfloat16 else _MOST_NARROW_OUTPUTS
    if filters[0].rows > most * window.groups or _is_linear(window):
        return False
    return window.groups > 1 or output[0] * prod(output[2:]) > _FEW_PIXELS


def _dense_type(x: Tensor) -> torch.dtype:
    """On most processors, PyTorch's convolution is quick only in float32."""
    is_quick = not x.is_cpu or (x.dtype is torch.bfloat16 and backend() in ("avx512", "amx"))
    return x.dtype if is_quick else torch.float32


def _decoded(storage: Storage, view: Geometry, x: Tensor, *, is_chosen: bool) -> Tensor:
    """It is no fallback where it is the quicker way, on another device, or for a small weight."""
    is_small = view.is_run() and prod(view.shape) <= _MOST_SMALL_VALUES
    if storage.kernels is cpu and not (is_chosen or is_small):
        report_fallback("convolution", storage.format.name, view.shape)
    return storage.values("convolution", view, _dense_type(x))


def _settings(window: Window) -> tuple[Any, ...]:
    """As `aten.convolution` takes them."""
    return (
        window.stride,
        window.padding,
        window.dilation,
        False,
        [0] * len(window.size),
        window.groups,
    )


def _is_linear(window: Window) -> bool:
    return prod(window.size) == window.groups == 1


def _mix_channels(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    return products.linear(x.movedim(1, -1).contiguous(), storage, matrix, bias).movedim(-1, 1)


def _margins(window: Window) -> list[int]:
    return [margin for margin in reversed(window.padding) for _ in range(2)]


def _samples(window: Window) -> tuple[Any, ...]:
    return (..., *(slice(None, None, step) for step in window.stride))
