"""Keeps a bias in its product, where the kernels check their rounding against the sum.

Unless a batch of inputs is contiguous, PyTorch's linear adds the bias in a step of its own.
torch.compile traces these functions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS = F.linear, torch.ops.aten.linear.default, F.multi_head_attention_forward


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if function is F.multi_head_attention_forward:
        return _attention(*args, **kwargs)
    return _linear(function, *args, **kwargs)


def _linear(
    linear: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Any = None, **options: Any
) -> Tensor:
    has_batch = bias is not None and not input.is_nested and input.ndim > 2 and weight.ndim == 2
    if not has_batch or options or (bias.ndim == 1 and input.is_contiguous()):
        return linear(input, weight, bias, **options)
    batch = input.shape[:-1]
    if bias.ndim > 1:
        bias = bias.expand(*batch, weight.shape[0]).flatten(0, -2)
    y: Tensor = linear(input.flatten(0, -2), weight, bias).unflatten(0, batch)
    return y


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Inputs that are the same stay so, since they then share a product."""
    queries = query.contiguous()
    keys = queries if key is query else key.contiguous()
    values = keys if value is key else value.contiguous()
    return F.multi_head_attention_forward(queries, keys, values, *args, **kwargs)
