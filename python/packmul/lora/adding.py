"""Adds, rescales and removes LoRAs. Each call prepares every weight before it replaces any."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn

from packmul import Error, PackedTensor
from packmul.checkpoints.folder import HUB_OPTIONS
from packmul.checkpoints.resuming import mark_packed
from packmul.checkpoints.source import PathLike, starts_as_gguf
from packmul.lora import files, origins
from packmul.lora.files import Contents
from packmul.lora.layers import Layers, models_of
from packmul.lora.plan import plan
from packmul.lora.problems import finite_number
from packmul.lora.weights import with_adapter


def add_lora(
    model: Any,
    source: PathLike | Mapping[str, Tensor],
    filename: PathLike | None = None,
    *,
    name: str | None = None,
    scale: float = 1.0,
    component: str | None = None,
    config: Any = None,
    **hub_options: Any,
) -> str:
    """Adds a LoRA's adapters to a model's weights, where they stay at low rank.

    Args:
        model: any module, packed or not, or a diffusers pipeline.
        source: a folder or Hub repository from PEFT or diffusers, a .safetensors file, a GGUF
            adapter of llama.cpp, or a state dict.
        filename: a file or subfolder of `source`.
        name: by default the file's or folder's.
        scale: a factor on top of the LoRA's own alpha / rank.
        component: applies only the part for this model of a pipeline, such as "text_encoder".
        config: a `peft.LoraConfig` or a dict of its fields, in place of the source's own.
        **hub_options: `revision`, `token`, `cache_dir`, `local_files_only`, `force_download`.

    Returns:
        The LoRA's name.

    Raises:
        packmul.Error: names all that cannot be applied, and why. The model is then unchanged.
    """
    if unknown := hub_options.keys() - HUB_OPTIONS:
        raise TypeError(f"add_lora() got an unexpected keyword argument {min(unknown)!r}")
    models = models_of(model)
    if not isinstance(source, str | os.PathLike | Mapping):
        raise Error(f"a LoRA is a path, a Hub name or a state dict, not {type(source).__name__}")
    if not isinstance(component, str | None):
        raise Error(f"component must be a name such as 'text_encoder', not {component!r}")
    what = "the LoRA" if isinstance(source, Mapping) else f"the LoRA {os.fspath(source)!r}"
    try:
        scale = finite_number("the scale", scale)
        name = _new_name(name, source, filename, list_loras(model))
        layers = {key: Layers(part) for key, part in models.items()}
        contents = _contents(
            source, filename, hub_options, layers.get("") or layers.get(component or "")
        )
        if config is not None:
            contents = Contents(contents.tensors, _fields(config))
        adapted = {
            change.slot: with_adapter(change.slot, name, *change.factors(), scale)
            for change in plan(contents, layers, component)
        }
    except (Error, OSError) as error:
        raise Error(f"cannot add {what}: {error}") from error
    origins.adapt(list(models.values()), adapted)
    for part in layers.values():
        mark_packed(part.model)
    return name


def list_loras(model: Any) -> dict[str, float]:
    """The name and scale of each LoRA on a model or pipeline."""
    slots = origins.slots_of(models_of(model).values())
    return {name: s for slot in slots for name, s in origins.adapters_of(slot.parameter).items()}


def rescale_lora(model: Any, name: str, scale: float) -> None:
    """Sets a LoRA's scale, in place of the one that it had."""
    scale = finite_number("rescale_lora: the scale", scale)
    _change(model, [name], partial(PackedTensor.rescale_adapter, scale=scale))


def remove_lora(model: Any, name: str | None = None) -> None:
    """Removes a LoRA, or with no name all of them. The model is then as if it never had them."""
    _change(model, list(list_loras(model)) if name is None else [name], PackedTensor.remove_adapter)


def _change(model: Any, names: list[str], change: Callable[[PackedTensor, str], None]) -> None:
    present = list(list_loras(model))
    for name in names:
        if name not in present:
            others = f"it has {', '.join(map(repr, present))}" if present else "it has none"
            raise Error(f"the model has no LoRA named {name!r}; {others}")
    models: list[nn.Module] = list(models_of(model).values())
    changed = {}
    for slot in origins.slots_of(models):
        weight = slot.parameter
        if not isinstance(weight, PackedTensor) or weight.adapters.keys().isdisjoint(names):
            continue
        if weight.is_meta:
            raise Error(f"{slot.name!r} has no values here; change LoRAs before offloading")
        changed[id(weight)] = copy = weight.scaled(1)
        for name in copy.adapters.keys() & names:
            change(copy, name)
    origins.update(models, changed)


def _new_name(name: object, source: Any, filename: Any, taken: Mapping[str, float]) -> str:
    if name is None and isinstance(source, Mapping):
        return next(it for n in count(1) if (it := f"lora_{n}") not in taken)
    if name is None:
        name = files.default_name(source, filename)
    if not isinstance(name, str) or not name:
        raise Error(f"its name must be a string with text in it, not {name!r}")
    if name in taken:
        raise Error(f"the model already has a LoRA named {name!r}; give another with name=")
    return name


def _contents(source: Any, filename: Any, options: dict[str, Any], only: Layers | None) -> Contents:
    if isinstance(source, Mapping):
        if filename is not None:
            raise Error(f"a state dict holds no file {filename!r}; a LoRA's name is given as name=")
        return Contents(source, {})
    path = files.locate(source, filename, options)
    return files.read_gguf(path, only) if starts_as_gguf(path) else files.read(path)


def _fields(config: Any) -> Mapping[str, Any]:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise Error(f"config must be a peft.LoraConfig or a dict, not {type(config).__name__}")
    return fields
