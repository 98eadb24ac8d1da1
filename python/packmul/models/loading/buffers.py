"""Buffers that a module computes in its constructor. No file holds them, and meta loses them."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from packmul.models.slots import Slot


def is_computed(slot: Slot) -> bool:
    return slot.attribute in slot.module._non_persistent_buffers_set


def recompute(model: nn.Module, slots: Iterable[Slot]) -> dict[Slot, Tensor]:
    """Values for those of the buffers that the model can make again, as transformers' can."""
    initialize = getattr(model, "_init_weights", None)
    if initialize is None or not hasattr(model, "base_model_prefix"):
        return {}
    values = {}
    for slot in slots:
        # Only a module without data is cheap to copy.
        if not all(parameter.is_meta for parameter in slot.module.parameters()):
            continue
        old, twin = slot.parameter, copy.deepcopy(slot.module)
        if not old.is_floating_point() and not old.dtype.is_signed:
            continue
        unset = torch.nan if old.is_floating_point() else torch.iinfo(old.dtype).min
        setattr(twin, slot.attribute, torch.full(old.shape, unset, dtype=old.dtype, device="cpu"))
        with torch.no_grad():
            initialize(twin)
        value = getattr(twin, slot.attribute)
        if not (value.isnan() | (value == unset)).any():
            values[slot] = value
    return values
