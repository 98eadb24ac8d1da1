"""Sees the inputs of every product with chosen weights.

It watches PyTorch's operators, not modules, because attention, experts and tied heads multiply by
weights, or by slices of them, without calling a layer.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from packmul._base.internals import TorchDispatchMode
from packmul.models.layers import is_convolution
from packmul.models.slots import Slot

#: Gets a weight's name, the expert's index or 0, and inputs as the rows of a matrix.
Listener = Callable[[str, int, Tensor], None]

# Where each operator has its first factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
# These arrive whole only where all their operands were made in inference mode.
_COMPOSITES = ("linear", "matmul", "einsum", "conv1d", "conv2d", "conv3d")
# A large input is unfolded in parts of about so many values.
_PATCH_VALUES = 1 << 22


def watched(slot: Slot) -> Tensor:
    """What `Watcher` knows a weight by: a matrix in the weight's own memory."""
    return _filters(slot.parameter.detach()) if is_convolution(slot.module) else slot.matrix


class Watcher(TorchDispatchMode):
    def __init__(self, matrices: Mapping[str, Tensor], listener: Listener) -> None:
        """`matrices` are views of the weights as [out, in] or [experts, out, in]."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._matrices = matrices
        self._listener = listener
        self._names = sorted(matrices, key=lambda name: matrices[name].data_ptr())
        self._starts = [matrices[name].data_ptr() for name in self._names]
        #: The latest copy of chosen experts: itself, the stack's name and the experts' indices.
        self._gathered: tuple[Tensor, str, Tensor] | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = func.overloadpacket.__name__, kwargs or {}
        if operator in _COMPOSITES:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if operator in _PRODUCTS:
            left, right = args[_PRODUCTS[operator] :][:2]
            if _is_plain(left) and _is_plain(right):
                self._see(left, right)
                self._see(right.mT, left.mT)
        elif operator in _GROUPED_PRODUCTS:
            self._see_groups(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        elif operator == "convolution" and not args[6] and self._owner(args[1]) is not None:
            for patches in _patches(*args[:2], *args[3:6]):
                self._see(patches, _filters(args[1]).T)
        result = func(*args, **kwargs)
        if operator == "index" and len(args[1]) == 1 and (name := self._owner(args[0])):
            is_stack = args[0].dim() == 3 and args[1][0].shape == result.shape[:1]
            self._gathered = (result, name, args[1][0]) if is_stack else None
        return result

    def _owner(self, view: Tensor) -> str | None:
        if not _is_plain(view) or (place := bisect_right(self._starts, view.data_ptr())) == 0:
            return None
        matrix = self._matrices[name := self._names[place - 1]]
        last = sum((n - 1) * step for n, step in zip(matrix.shape, matrix.stride(), strict=True))
        is_inside = view.data_ptr() <= matrix.data_ptr() + last * matrix.element_size()
        return name if is_inside and view.device == matrix.device else None

    def _see(self, inputs: Tensor, weight: Tensor) -> None:
        """Notes `inputs @ weight`, if that sums over the input channels of a watched weight."""
        if self._gathered is not None and weight.data_ptr() == self._gathered[0].data_ptr():
            _, stack, experts = self._gathered
            if inputs.dim() == 3 and inputs.shape[-1] == self._matrices[stack].shape[-1]:
                for expert in experts.unique().tolist():
                    self._listener(stack, expert, inputs[experts == expert].flatten(0, 1))
            return
        if (name := self._owner(weight)) is None or inputs.numel() == 0:
            return
        matrix = self._matrices[name]
        if (weight.shape[-2], weight.stride(-2)) != (matrix.shape[-1], matrix.stride(-1)):
            return
        if matrix.dim() == 2:
            self._listener(name, 0, inputs.flatten(0, -2))
        elif weight.dim() == 3:
            for rows, one in zip(inputs, weight, strict=True):
                self._see(rows, one)
        else:
            offset = (weight.data_ptr() - matrix.data_ptr()) // matrix.element_size()
            self._listener(name, offset // matrix.stride(0) % len(matrix), inputs)

    def _see_groups(self, inputs: Tensor, stack: Tensor, ends: Tensor | None) -> None:
        if self._owner(stack) is None or stack.dim() != 3:
            return
        if ends is None:
            self._see(inputs, stack)
            return
        for weight, (start, stop) in zip(stack, pairwise([0, *ends.tolist()]), strict=True):
            self._see(inputs[start:stop], weight)


def _filters(weight: Tensor) -> Tensor:
    """In the order of memory, since flattening a weight with its channels last would copy it."""
    return weight.permute(0, *sorted(range(1, weight.ndim), key=weight.stride)[::-1]).flatten(1)


def _patches(x: Tensor, weight: Tensor, *settings: Sequence[int]) -> Iterator[Tensor]:
    """What a convolution's filters multiply, as rows. The settings: stride, padding, dilation."""
    axes, most = x.ndim - 2, max(_PATCH_VALUES, x.numel())
    stride, padding, dilation = (list(it) * (axes // len(it)) for it in settings)
    x = torch.constant_pad_nd(x, [margin for margin in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(weight.shape[2:]):
        reach = dilation[axis] * (size - 1) + 1
        x = x.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
    parts = [x := x.movedim(1, 1 + axes)]
    if x.numel() > most:
        parts = [it for image in x for it in image.split(max(1, most // image[0].numel()))]
    return (part.reshape(-1, weight[0].numel()) for part in parts)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
