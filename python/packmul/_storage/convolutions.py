"""Convolutions of plain tensors with any view of a storage that has values."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from packmul._base.fallbacks import report_fallback
from packmul._storage import products
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import TILE_ROWS
from packmul.devices import cpu
from packmul.devices.weight import Window

aten = torch.ops.aten
# Blocks that span the filters of so small a weight may lie in strips, which no kernel takes.
_MOST_SMALL_VALUES = 1 << 20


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


def cpu_filters(storage: Storage, view: Geometry, groups: int) -> list[Any]:
    """What the CPU's kernel takes, or nothing if another way is quicker or the only one."""
    matrix = view.filters()
    if storage.kernels is not cpu or matrix is None or _is_depthwise(view, groups):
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
    if filters := cpu_filters(storage, view, window.groups):
        y = empty_images(x, output_shape(x.shape, view.shape[0], window), channels_last)
        cpu.convolution(x, filters, window, y, bias)
        return y
    if _is_linear(window):
        pixels = torch.constant_pad_nd(x, _margins(window)) if any(window.padding) else x
        y = _mix_channels(pixels[_samples(window)], storage, view.without_window(), bias)
    else:
        weight = _decoded(storage, view, window, x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        y = aten.convolution(x, weight, bias, *window[1:4], False, [0], window.groups)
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
    y = empty_images(x, shape, channels_last)
    if filters := cpu_filters(storage, view, window.groups):
        cpu.transposed_convolution(x, filters, window, y)
        return y
    if _is_linear(window):
        padded = torch.constant_pad_nd(y.zero_(), _margins(window))
        mixed = _mix_channels(x, storage, view.without_window().transposed(), None)
        padded[_samples(window)].copy_(mixed)
        return y.copy_(torch.constant_pad_nd(padded, [-margin for margin in _margins(window)]))
    weight, settings = _decoded(storage, view, window, x.dtype), (False, [0], window.groups)
    wanted = [True, False, False]
    return y.copy_(
        aten.convolution_backward(x, y, weight, None, *window[1:4], *settings, wanted)[0]
    )


def _decoded(storage: Storage, view: Geometry, window: Window, dtype: torch.dtype) -> Tensor:
    """On another device, for narrow groups and for a small weight, this is no fallback."""
    is_small = view.is_run() and prod(view.shape) <= _MOST_SMALL_VALUES
    if storage.kernels is cpu and not (is_small or _is_depthwise(view, window.groups)):
        report_fallback("convolution", storage.format.name, view.shape)
    return storage.values("convolution", view, dtype)


def _is_depthwise(view: Geometry, groups: int) -> bool:
    return groups > 1 and view.shape[0] < groups * TILE_ROWS


def _is_linear(window: Window) -> bool:
    return prod(window.size) == window.groups == 1


def _mix_channels(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    return products.linear(x.movedim(1, -1).contiguous(), storage, matrix, bias).movedim(-1, 1)


def _margins(window: Window) -> list[int]:
    return [margin for margin in reversed(window.padding) for _ in range(2)]


def _samples(window: Window) -> tuple[Any, ...]:
    return (..., *(slice(None, None, step) for step in window.stride))
