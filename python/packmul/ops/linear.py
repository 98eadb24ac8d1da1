"""What models call once a layer and token. The usual case skips PyTorch's dispatcher."""

from math import prod
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    DisableTorchFunctionSubclass,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from packmul import _kernels
from packmul._geometry import row_sets
from packmul._kernels import DTYPES, is_plain
from packmul._native import Error
from packmul.ops.products import check_bias, check_operand
from packmul.ops.table import intercepts
from packmul.tensor import PackedTensor


@intercepts(torch.nn.functional.linear)
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    if out is not None:
        y = linear(input, weight, bias)
        return out.resize_(y.shape).copy_(y)
    if type(weight) is PackedTensor:
        direct = _direct(input, weight, False, bias)
        if direct is not None:
            return direct
    with DisableTorchFunctionSubclass():
        if isinstance(weight, PackedTensor) and weight.ndim == 2:
            if input.is_nested:
                return torch.nn.functional.linear(input, weight.dequantize(input.dtype), bias)
            return _through_dispatcher(input, weight, bias)
        return torch.nn.functional.linear(input, weight, bias)


@intercepts(torch.addmm)
def addmm(*args: Any, **kwargs: Any) -> Tensor:
    """GPT-2's Conv1D calls this where other layers call F.linear."""
    if len(args) == 3 and not kwargs:
        bias, x, weight = args
        if type(weight) is PackedTensor and isinstance(x, Tensor) and x.ndim == 2:
            y = _direct(x, weight, True, bias)
            if y is not None:
                return y
    with DisableTorchFunctionSubclass():
        return torch.addmm(*args, **kwargs)


def _direct(x: Tensor, weight: PackedTensor, transpose: bool, bias: Tensor | None) -> Tensor | None:
    """The product straight from the kernel, or None if the call needs more than that."""
    storage = weight._storage
    stored = storage.weight
    rectangles = row_sets(weight._geometry, storage.columns, transpose)
    if not rectangles or stored is None or not is_plain(x) or x.dtype not in DTYPES:
        return None
    rows, columns = weight._geometry.shape
    if transpose:
        rows, columns = columns, rows
    if x.ndim == 0 or x.shape[-1] != columns:
        return None
    if bias is not None and not (is_plain(bias) and bias.dtype in DTYPES and bias.shape == (rows,)):
        return None
    if is_grad_enabled():
        with DisableTorchFunctionSubclass():
            if x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad):
                return None
    # Whatever records or transforms operators must get to see this one.
    if (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return None
    if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    if len(rectangles) > 1:
        return _kernels.interleaved_linear(x, [stored.slice(*part) for part in rectangles], bias)
    if rows != storage.rows or columns != storage.columns:
        stored = stored.slice(*rectangles[0])
    return _kernels.linear(x, stored, bias)


def _through_dispatcher(input: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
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
        if bias.ndim > 1:
            bias = bias.expand(*batch, outputs).reshape(prod(batch), outputs)
    if weight.requires_grad and is_grad_enabled():
        right = weight.to(input.dtype).t()
    else:
        # Not weight.t(): while a graph holds a view of a parameter, Module.to cannot replace it.
        storage = weight._storage.snapshot()
        right = PackedTensor._wrap(storage, weight._geometry.transposed(), input.dtype)
    x = input.reshape(prod(batch), inputs)
    y = torch.mm(x, right) if bias is None else torch.addmm(bias, x, right)
    return y.view(*batch, outputs)
