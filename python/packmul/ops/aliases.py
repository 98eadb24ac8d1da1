"""Keeps views and graphs from holding on to a frozen parameter.

`Module.to` swaps such a parameter for a new one, and fails while anything else refers to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packmul.ops.table import intercepts
from packmul.tensor import PackedTensor

_VIEWS = """
    __getitem__ chunk expand flatten movedim narrow permute reshape select split squeeze swapaxes t
    tensor_split transpose unbind unflatten unsqueeze view view_as
"""
_PRODUCTS = "addmv baddbmm bmm conv1d conv2d conv3d einsum mm mv _grouped_mm"


def released(value: Any) -> Any:
    """An alias in place of a frozen packed parameter. Torch functions must be off."""
    is_parameter = type(value) is PackedTensor and "_is_param" in value.__dict__
    if not is_parameter or value.requires_grad or torch.compiler.is_compiling():
        return value
    return value.detach()


def call_on_aliases(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*map(released, args), **{key: released(kwargs[key]) for key in kwargs})


def _intercept(function: Callable[..., Any]) -> None:
    intercepts(function)(lambda *args, **kwargs: call_on_aliases(function, args, kwargs))


for _name in (_VIEWS + _PRODUCTS).split():
    for _owner in (torch, Tensor):
        if hasattr(_owner, _name):
            _intercept(getattr(_owner, _name))
for _function in (Tensor.T.__get__, Tensor.mT.__get__, F.multi_head_attention_forward):  # type: ignore[attr-defined]
    _intercept(_function)
