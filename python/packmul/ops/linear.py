"""F.linear, which models call once a layer and token: its usual case skips the dispatcher."""

from math import prod

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from packmul import _kernels
from packmul._kernels import DTYPES, is_plain
from packmul._native import Error
from packmul.ops.products import check_bias, check_operand
from packmul.ops.table import intercepts
from packmul.tensor import PackedTensor


@intercepts(torch.nn.functional.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        type(weight) is PackedTensor
        and (matrix := weight._matrix) is not None
        and (stored := weight._storage.weight) is not None
        and is_plain(input)
        and input.dtype in DTYPES
        and input.shape[-1:] == (matrix.columns,)
        and (
            bias is None
            or (is_plain(bias) and bias.dtype in DTYPES and bias.shape == (matrix.rows,))
        )
        and not (is_grad_enabled() and _any_requires_grad(input, weight, bias))
        and not _is_observed()
    ):
        return _kernels.linear(input, stored.slice(*matrix), bias)
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(weight, PackedTensor) and weight.ndim == 2 and not input.is_nested:
            return _through_dispatcher(input, weight, bias)
        return torch.nn.functional.linear(input, weight, bias)


def _any_requires_grad(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if input.requires_grad or (bias is not None and bias.requires_grad):
        return True
    with torch._C.DisableTorchFunctionSubclass():
        return weight.requires_grad


def _is_observed() -> bool:
    """Whether something in PyTorch wants to see, record or change each operator."""
    return (
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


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
