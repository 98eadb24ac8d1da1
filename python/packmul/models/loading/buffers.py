"""Tensors that a module computes in its constructor. No file holds them, and meta loses them."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from packmul._base.internals import buffers_of, parameters_of, tree_leaves, unsaved_buffers_of
from packmul.models.hub import is_transformers_model
from packmul.models.slots import Slot

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Lost(NamedTuple):
    """A non-persistent buffer without values, or a plain attribute that holds such tensors."""

    name: str
    module: nn.Module
    attribute: str


def is_computed(slot: Slot) -> bool:
    return slot.attribute in unsaved_buffers_of(slot.module)


def find_lost(model: nn.Module, slots: Iterable[Slot]) -> list[Lost]:
    """`slots` are those that the file does not fill."""
    buffers = (slot for slot in slots if is_computed(slot) and slot.parameter.is_meta)
    return [*(Lost(it.name, it.module, it.attribute) for it in buffers), *_lost_attributes(model)]


def recompute(model: nn.Module, lost: list[Lost]) -> dict[Lost, Any]:
    """Values for those that transformers or diffusers can make again."""
    values: dict[Lost, Any] = dict(_initialized(model, lost))
    for owner in model.modules():
        if not (waiting := [it for it in lost if it not in values]):
            break
        if is_transformers_model(owner) or hasattr(type(owner), "register_to_config"):
            values |= _constructed(owner, waiting)
    return values


def _lost_attributes(model: nn.Module) -> Iterator[Lost]:
    for layer, module in model.named_modules():
        for attribute, value in vars(module).items():
            if attribute in _OF_EVERY_MODULE or not _lacks_values(value):
                continue
            # A hook makes `weight` from `weight_v` or `weight_orig` on each call.
            if not any(f"{attribute}_{end}" in parameters_of(module) for end in ("v", "orig")):
                yield Lost(f"{layer}.{attribute}".removeprefix("."), module, attribute)


def _lacks_values(value: object) -> bool:
    return any(type(leaf) is Tensor and leaf.is_meta for leaf in tree_leaves(value))


def _initialized(model: nn.Module, lost: list[Lost]) -> Iterator[tuple[Lost, Tensor]]:
    """transformers fills its buffers where it initializes weights, which is the quicker way."""
    initialize = getattr(model, "_init_weights", None)
    if initialize is None or not hasattr(model, "base_model_prefix"):
        return
    for place in lost:
        old = buffers_of(place.module).get(place.attribute)
        # Only a module without data is cheap to copy.
        if old is None or not all(parameter.is_meta for parameter in place.module.parameters()):
            continue
        if not old.is_floating_point() and not old.dtype.is_signed:
            continue
        twin = copy.deepcopy(place.module)
        unset = torch.nan if old.is_floating_point() else torch.iinfo(old.dtype).min
        setattr(twin, place.attribute, torch.full(old.shape, unset, dtype=old.dtype, device="cpu"))
        with torch.no_grad():
            initialize(twin)
        value = getattr(twin, place.attribute)
        if not (value.isnan() | (value == unset)).any():
            yield place, value


def _constructed(owner: nn.Module, lost: list[Lost]) -> dict[Lost, Any]:
    """Takes them from a second model of the same configuration."""
    layers = {module: layer for layer, module in owner.named_modules()}
    own = [place for place in lost if place.module in layers]
    if not own or (twin := _without_weights(owner)) is None:
        return {}
    twins, values = dict(twin.named_modules()), {}
    for place in own:
        module, old = twins.get(layers[place.module]), getattr(place.module, place.attribute)
        if type(module) is not type(place.module) or not hasattr(module, place.attribute):
            continue
        value = getattr(module, place.attribute)
        if isinstance(old, Tensor) and isinstance(value, Tensor):
            if value.shape != old.shape:
                continue
            value = value.to(old.dtype)
        if not _lacks_values(value):
            values[place] = value
    return values


def _without_weights(model: Any) -> nn.Module | None:
    """Built anew, with only its parameters on meta. None if its class needs more than a config."""
    thread, twin = threading.get_ident(), None

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:  # all threads share the hook
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    build = type(model) if is_transformers_model(model) else model.from_config
    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.device("cpu"), torch.random.fork_rng(devices=[]), suppress(Exception):
        twin = build(copy.deepcopy(model.config))
    return twin
