"""A stand-in for a model, for libraries that work out sizes from shapes and dtypes alone."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from packmul import PackedTensor
from packmul._base.internals import buffers_of, modules_of, parameters_of
from packmul.models.slots import check_is_module, find_tied_buffers, find_tied_slots

Model = TypeVar("Model", bound=nn.Module)


def skeleton(model: Model) -> Model:
    """The model's structure on the meta device, with each packed weight as its count of bytes.

    accelerate takes a tensor's size from its dtype, which for a packed one is a float type. Its
    `compute_module_sizes`, `get_balanced_memory` and `infer_auto_device_map` give true figures
    for the skeleton, and they hold for the model. A skeleton has no values and cannot run.
    """
    check_is_module("skeleton", model)
    twins = {id(module): _shallow_copy(module) for module in model.modules()}
    for twin in twins.values():
        children = modules_of(twin)
        children.update({n: twins[id(m)] for n, m in children.items() if m is not None})
    for slots in (*find_tied_slots(model), *find_tied_buffers(model)):
        stand_in = _stand_in(slots[0].parameter)
        parameter = nn.Parameter(stand_in, requires_grad=False)
        for slot in slots:
            twin = twins[id(slot.module)]
            if slot.is_buffer:
                buffers_of(twin)[slot.attribute] = stand_in
            else:
                parameters_of(twin)[slot.attribute] = parameter
    return twins[id(model)]  # type: ignore[return-value]


def _shallow_copy(module: nn.Module) -> nn.Module:
    # `copy.copy` refuses a parametrized module, and would share the tables of tensors and hooks.
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict | set) else value
    return twin


def _stand_in(tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedTensor):
        return torch.empty(tensor.nbytes, dtype=torch.uint8, device="meta")
    shape = (0,) if nn.parameter.is_lazy(tensor) else tensor.shape
    return torch.empty(shape, dtype=tensor.dtype, device="meta")
