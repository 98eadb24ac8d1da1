"""What a layer was before its first adapter, so that it can be that again after its last.

Adapters themselves live in the weights, and are saved with them. A weight that takes one stops
being a float parameter, and stops being tied.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from packmul import PackedTensor
from packmul._base.internals import parameters_of
from packmul.models.hub import is_transformers_model
from packmul.models.loading.stored import have_same_values
from packmul.models.slots import Slot

_ORIGIN = "_packmul_lora_origin"
_DECLARED_TIES = "_packmul_declared_ties"


@dataclass(frozen=True)
class Origin:
    strides: tuple[int, ...] | None
    """Those of a float weight; None for a packed one."""
    requires_grad: bool
    tied: tuple[tuple[nn.Module, str], ...]
    """The other holders of the same parameter."""


def slots_of(models: Iterable[nn.Module]) -> Iterator[Slot]:
    """Each place that holds a parameter, once."""
    seen = set()
    for model in models:
        for layer, module in model.named_modules():
            if module not in seen:
                seen.add(module)
                for attribute, parameter in parameters_of(module).items():
                    if parameter is not None:
                        yield Slot(layer, module, attribute, parameter)


def adapters_of(weight: Tensor) -> dict[str, float]:
    return weight.adapters if isinstance(weight, PackedTensor) else {}


def was_float(slot: Slot) -> bool:
    origin = _origin(slot)
    return origin is not None and origin.strides is not None


def adapt(models: list[nn.Module], weights: Mapping[Slot, Tensor]) -> None:
    """Gives each slot a weight of its own."""
    holders: dict[int, list[tuple[nn.Module, str]]] = {}
    for slot in slots_of(models):
        holders.setdefault(id(slot.parameter), []).append((slot.module, slot.attribute))
    parameters = {slot: nn.Parameter(weight, False) for slot, weight in weights.items()}
    for slot, parameter in parameters.items():
        old, earlier = slot.parameter, _origin(slot)
        tied = [it for it in holders.get(id(old), ()) if it != (slot.module, slot.attribute)]
        if isinstance(old, PackedTensor):
            origin = earlier or Origin(None, old.requires_grad, ())
        else:
            origin = Origin(old.stride(), old.requires_grad, earlier.tied if earlier else ())
        vars(slot.module)[_ORIGIN] = replace(origin, tied=tuple({*origin.tied, *tied}))
        parameters_of(slot.module)[slot.attribute] = parameter
    _declare_ties(models)


def update(models: list[nn.Module], weights: Mapping[int, Tensor], *, retie: bool = True) -> None:
    """Replaces parameters, given by their `id`. Those left with no adapter become as they were."""
    parameters: dict[int, nn.Parameter] = {}
    changed = [slot for slot in slots_of(models) if id(slot.parameter) in weights]
    for slot in changed:
        if id(slot.parameter) not in parameters:
            parameters[id(slot.parameter)] = _parameter(slot, weights[id(slot.parameter)])
    for slot in changed:
        parameters_of(slot.module)[slot.attribute] = parameters[id(slot.parameter)]
    for slot in list(slots_of(models)):
        if _origin(slot) is not None and not adapters_of(slot.parameter):
            _release(slot, retie)
    _declare_ties(models)


def _origin(slot: Slot) -> Origin | None:
    return vars(slot.module).get(_ORIGIN) if slot.attribute == "weight" else None


def _parameter(slot: Slot, weight: Tensor) -> nn.Parameter:
    origin = _origin(slot)
    if origin is None or adapters_of(weight):
        return nn.Parameter(weight, slot.parameter.requires_grad)
    if origin.strides is not None:
        values = weight.dequantize() if isinstance(weight, PackedTensor) else weight
        # A convolution's result depends on its weight's memory format. Training needs a tensor
        # from outside inference mode.
        with torch.inference_mode(False):
            weight = values.new_empty_strided(values.shape, origin.strides).copy_(values)
    return nn.Parameter(weight, origin.requires_grad)


def _release(slot: Slot, retie: bool) -> None:
    origin = vars(slot.module).pop(_ORIGIN)
    for module, attribute in origin.tied if retie else ():
        own = parameters_of(slot.module)[slot.attribute]
        other = parameters_of(module).get(attribute)
        if own is None or other is None or other is own:
            continue
        if adapters_of(other):  # it is tied again when that has none either
            vars(slot.module)[_ORIGIN] = replace(origin, strides=None)
        elif not any(map(_has_delta, (own, other))) and have_same_values(own, other):
            parameters_of(slot.module)[slot.attribute] = other


def _has_delta(weight: Tensor) -> bool:
    return isinstance(weight, PackedTensor) and weight.delta is not None


def _declare_ties(models: list[nn.Module]) -> None:
    """Or transformers' `tie_weights` would tie an adapted head to the embedding again."""
    parts: list[Any] = [it for model in models for it in model.modules()]
    for part in filter(is_transformers_model, parts):
        if _DECLARED_TIES in vars(part):
            part._tied_weights_keys, part.all_tied_weights_keys = vars(part).pop(_DECLARED_TIES)
        every = getattr(part, "all_tied_weights_keys", {})
        if (intact := _intact(part, every)) != every:
            vars(part)[_DECLARED_TIES] = part._tied_weights_keys, every
            part._tied_weights_keys = part.all_tied_weights_keys = intact


def _intact(model: nn.Module, ties: Mapping[str, str]) -> dict[str, str]:
    intact = dict(ties)
    for target, source in ties.items():
        with suppress(AttributeError):  # the user has replaced the head
            if attrgetter(target)(model) is not attrgetter(source)(model):
                del intact[target]
    return intact
