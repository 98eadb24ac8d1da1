"""`.data`, and the calls that make a tensor stand for other contents."""

from typing import Any
from weakref import getweakrefs

import torch
from torch import Tensor, nn

from packmul._base import internals
from packmul._base.internals import DisableTorchFunctionSubclass
from packmul._base.text import size_text
from packmul._base.warnings import user_call, warn_of_growth
from packmul._native import Error
from packmul._storage.operators import can_use_kernels
from packmul.tensor.ops import deltas
from packmul.tensor.ops.table import intercepts
from packmul.tensor.packed import COMPUTE_TYPES, PackedTensor
from packmul.tensor.wrapper import assign_data

_get_data = Tensor.data.__get__  # type: ignore[attr-defined]


@intercepts(_get_data)
def get_data(tensor: PackedTensor) -> Any:
    with DisableTorchFunctionSubclass():
        data = _get_data(tensor)
    data._is_data = True
    return data


@intercepts(assign_data)
def set_data(tensor: PackedTensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise Error(f"a packed tensor's .data must be a tensor, not {type(data).__name__}.")
    with DisableTorchFunctionSubclass():
        if not isinstance(data, PackedTensor):
            if (changed := _holding(tensor, data.detach())) is None:
                return _unpack(tensor, data.detach())
            data = changed
        if internals.has_compatible_shallow_copy_type(tensor, data):
            assign_data(tensor, data)
            tensor._bind(data._storage, data._geometry, data.dtype)
        else:
            _become(tensor, data)


@intercepts(internals.has_compatible_shallow_copy_type)
def can_take_as_data(parameter: Tensor, converted: Tensor) -> Any:
    """`Module.to` asks this, and otherwise makes a new parameter, which would undo ties."""
    if not isinstance(converted, PackedTensor):
        return NotImplemented
    if not isinstance(parameter, PackedTensor):
        return False
    # If nothing else refers to it, `_become` takes it to any device.
    return NotImplemented if getweakrefs(parameter) or internals.use_count(parameter) > 1 else True


@intercepts(Tensor.copy_)
def copy_into_new_layer(target: Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    """diffusers fuses projections by copying their `cat` into a new dense layer's weight."""
    if type(target) is not nn.Parameter or not isinstance(source, PackedTensor):
        return NotImplemented
    if not source._is_concatenation or user_call().package != "diffusers":
        return NotImplemented
    if target.shape != source.shape or target.dtype != source.dtype:
        return NotImplemented
    was_trained = target.requires_grad
    try:
        _become(target.requires_grad_(False), source.scaled(1))
    except Error:  # something else refers to its memory
        target.requires_grad_(was_trained)
        return NotImplemented
    return target


def _holding(tensor: PackedTensor, values: Tensor) -> PackedTensor | None:
    """The same blocks with a delta. As for a dense tensor, earlier views keep their values."""
    if values.shape != tensor.shape or values.dtype not in COMPUTE_TYPES:
        return None
    if not can_use_kernels(tensor._storage, values):
        return None
    storage = tensor._storage.duplicate()
    deltas.assign(PackedTensor._wrap(storage, tensor._geometry, tensor.dtype), values)
    return PackedTensor._wrap(storage, tensor._geometry, values.dtype)


def _unpack(tensor: PackedTensor, data: Tensor) -> None:
    """No delta leads to values of another shape, as `resize_token_embeddings` assigns them."""
    if data.numel() and not data.is_meta:
        warn_of_growth(
            f"A {tensor.format} {list(tensor.shape)} is no longer packed: its .data is now a dense "
            f"{list(data.shape)} of {size_text(data.nbytes)}.",
            data.untyped_storage(),
        )
    _become(tensor, data)


def _become(tensor: Tensor, data: Tensor) -> None:
    """Gives the Python object another tensor's class and contents."""
    ours = {*PackedTensor._contents, internals.IS_PARAMETER}
    attributes = {name: value for name, value in tensor.__dict__.items() if name not in ours}
    if isinstance(tensor, nn.Parameter):
        other: Tensor = nn.Parameter(data, tensor.requires_grad)
    else:
        other = data.detach().requires_grad_(tensor.requires_grad)
    try:
        torch.utils.swap_tensors(tensor, other)
    except RuntimeError as error:
        raise Error(
            f"a packed tensor cannot take this .data while something else refers to it. Replace "
            f"the parameter instead. ({error})"
        ) from error
    tensor.__dict__.update(attributes)
