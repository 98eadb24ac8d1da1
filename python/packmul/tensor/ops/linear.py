"""What models call once a layer and token. The usual case skips PyTorch's dispatcher."""

from math import prod
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from packmul._base.internals import (
    DisableAutocast,
    DisableTorchFunctionSubclass,
    are_operators_observed,
    is_any_autocast_enabled,
)
from packmul._base.precision import current_precision, precision
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul._storage import products
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.tensor.ops.fallback import fall_back
from packmul.tensor.ops.matmul import check_bias, check_operand, store
from packmul.tensor.ops.table import intercepts
from packmul.tensor.packed import PackedTensor


@intercepts(torch.nn.functional.linear)
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Any:
    if out is not None:
        y = linear(input, weight, bias)
        return y if y is NotImplemented else store(y, out)
    if type(weight) is not PackedTensor or weight._ndim != 2:
        return NotImplemented
    if (y := _direct(input, weight, weight._geometry, bias)) is not None:
        return y
    with DisableTorchFunctionSubclass():
        if input.is_nested:
            dense = fall_back("linear", weight, input.dtype)
            return torch.nn.functional.linear(input, dense, bias)
        return _through_dispatcher(input, weight, bias)


@intercepts(torch.addmm)
def addmm(*args: Any, **kwargs: Any) -> Any:
    """GPT-2's Conv1D calls this where other layers call F.linear."""
    if len(args) == 3 and not kwargs:
        bias, x, weight = args
        if _are_factors(x, weight) and x.ndim == 2:
            y = _direct(x, weight, weight._geometry.transposed(), bias)
            if y is not None:
                return y
    return NotImplemented


@intercepts(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs or not isinstance(args[0], Tensor):
        return NotImplemented
    x, weight = args
    if _are_factors(x, weight):
        y = _direct(x, weight, weight._geometry.transposed(), None)
        return NotImplemented if y is None else y
    if type(weight) is PackedTensor and weight.ndim == 3 < x.ndim and x.shape[-3] == len(weight):
        # PyTorch would copy the stack for each place in the batch.
        rows = x.movedim(-3, 0)
        y = torch.bmm(rows.flatten(1, -2), weight)
        return y.unflatten(1, rows.shape[1:-1]).movedim(0, -3).contiguous()
    return NotImplemented


def _are_factors(x: object, weight: object) -> bool:
    return type(weight) is PackedTensor and weight._ndim == 2 and isinstance(x, Tensor)


def _direct(x: Tensor, weight: PackedTensor, matrix: Geometry, bias: Tensor | None) -> Any:
    """The product straight from the kernel, or None if the call needs more than that."""
    storage = weight._storage
    is_plain = storage.kernels.is_plain
    if storage.weight is None or not is_plain(x) or x.dtype not in DTYPES:
        return None
    rows, columns = matrix.shape
    if x.ndim == 0 or x.shape[-1] != columns:
        return None
    if bias is not None and not (is_plain(bias) and bias.dtype in DTYPES and bias.shape == (rows,)):
        return None
    if are_operators_observed():
        return None
    multiply = products.linear
    if is_grad_enabled():
        with DisableTorchFunctionSubclass():
            if weight.requires_grad:
                return None
        if x.requires_grad or (bias is not None and bias.requires_grad):
            multiply = _FrozenLinear.apply
    # The first test does not know of Apple's GPUs.
    if (is_any_autocast_enabled() or x.is_mps) and torch.is_autocast_enabled(x.device.type):
        with DisableAutocast():
            return multiply(x.to(torch.get_autocast_dtype(x.device.type)), storage, matrix, bias)
    return multiply(x, storage, matrix, bias)


class _FrozenLinear(torch.autograd.Function):
    """Keeps the tiles for the backward pass, and the precision that the forward pass had."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, storage: Storage, matrix: Geometry, bias: Any) -> Tensor:
        ctx.storage, ctx.matrix, ctx.precision = storage.snapshot(), matrix, current_precision()
        # Autograd forbids writing to a function's output that is a view.
        return products.linear(x, storage, matrix, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            weight = PackedTensor._wrap(ctx.storage, ctx.matrix.transposed(), gradient.dtype)
            with precision(ctx.precision.name), DisableAutocast():
                of_x = torch.nn.functional.linear(gradient, weight)
        if ctx.needs_input_grad[3]:
            of_bias = gradient.sum_to_size(gradient.shape[-1])
        return of_x, None, None, of_bias


def _through_dispatcher(input: Tensor, weight: PackedTensor, bias: Tensor | None) -> Any:
    outputs, inputs = weight.shape
    check_operand("linear", "the input", input, weight)
    if input.shape[-1:] != (inputs,):
        raise Error(
            f"linear: the weight is {outputs} x {inputs}, so the input's last size must be "
            f"{inputs}, but its shape is {list(input.shape)}."
        )
    batch = input.shape[:-1]
    if bias is not None:
        check_bias("linear", bias, weight, (*batch, outputs))
    if torch.compiler.is_compiling():
        return NotImplemented
    if bias is not None and bias.ndim > 1:
        bias = bias.expand(*batch, outputs).reshape(prod(batch), outputs)
    x, right = input.reshape(prod(batch), inputs), weight.to(input.dtype).t()
    y = torch.mm(x, right) if bias is None else torch.addmm(bias, x, right)
    return y.view(*batch, outputs)
