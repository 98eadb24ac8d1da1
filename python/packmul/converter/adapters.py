"""A PEFT adapter as the input: its factors become those of a LoRA GGUF for llama.cpp."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from packmul import Error, format_info
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.source import PathLike, locate
from packmul.converter.llama_layout import current_name, in_rotary_order, llama_cpp_names
from packmul.converter.source import Source, SourceTensor, in_memory
from packmul.lora import files
from packmul.lora.layers import Layers
from packmul.lora.plan import Change, plan
from packmul.lora.problems import Refusals, finite_number
from packmul.models import hub
from packmul.models.architectures import describe
from packmul.models.architectures.base import Description, NoLayout
from packmul.models.language.configs import build_config
from packmul.models.language.hparams import EMBEDDING, Hyperparameters
from packmul.models.slots import find_tied_slots

_VISION_PARTS = {"vision_tower", "multi_modal_projector"}


def adapter_source(path: Path, base: PathLike | None) -> Source:
    """Of the base model, only the configuration is read."""
    try:
        contents = files.read(files.locate(path, None, {}))
        base = base or contents.settings.get("base_model_name_or_path")
        config = _base_config(base)
        description = describe(config)
        model = hub.empty_model(config, {"dtype": torch.float32})
        changes = plan(contents, {"": Layers(model)}, None, needs_values=False)
        alpha = finite_number("lora_alpha", contents.settings.get("lora_alpha", 0))
        used = [it for it in changes if _VISION_PARTS.isdisjoint(it.slot.layer.split("."))]
        tensors = [
            tensor
            for name, change in _by_stored_name(used, model, description).items()
            for tensor in _factors(name, change, description, alpha)
        ]
    except (Error, NoLayout, OSError) as error:
        raise Error(f"cannot convert the adapter {str(path)!r}: {error}") from error
    metadata = {
        "general.architecture": description.architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    source = Source(tensors, metadata, base=base)
    if unused := len(changes) - len(used):
        source.notes.append(f"Left out {unused} layers that are no part of the language model.")
    return source


def adapter_format(source: Source, asked: str | None) -> str:
    """The format of all factors. `asked` is None by default, which keeps their values."""
    if asked is None or format_info(asked).bits >= 8:
        return asked or "f32"
    source.notes.append(f"An adapter is small and {asked} would blur it, so it is written in f16.")
    return "f16"


def _base_config(base: Any) -> Any:
    way_out = "name the model that it was trained on with --base"
    if not base:
        raise Error(f"its {files.PEFT_CONFIG} has no base model; {way_out}")
    try:
        if not hub.is_gguf(base, {}):
            return hub.load_config(hub.checked_source(base))
        with Checkpoint(locate(base, None)) as file:
            return build_config(Hyperparameters(file), {})
    except Error as error:
        raise Error(f"{str(error).rstrip('.')}; {way_out}") from error


def _by_stored_name(
    changes: list[Change], model: Any, description: Description
) -> dict[str, Change]:
    rename, refusals = llama_cpp_names(description), Refusals()
    tied = {slot.module for slots in find_tied_slots(model) if len(slots) > 1 for slot in slots}
    named = {}
    for change in changes:
        slot = change.slot
        name = rename(current_name(slot.name))
        if slot.module in tied:
            # llama.cpp finds an adapter by the tensor's name, and fails on the second use.
            cause = "llama.cpp cannot adapt a tied embedding or head; merge the adapter instead"
            refusals.add(cause, slot.layer)
        elif name is None or (isinstance(slot.module, nn.Embedding) and name != EMBEDDING):
            refusals.add("llama.cpp adapts no such layer; merge the adapter instead", slot.layer)
        else:
            named[name] = change
    refusals.check()
    return named


def _factors(
    name: str, change: Change, description: Description, alpha: float
) -> Iterator[SourceTensor]:
    down, up = change.factors()
    # The file has one alpha, which llama.cpp divides by each layer's rank, or ignores if it is 0.
    # So `up` keeps the rest of the layer's scale: that of rsLoRA or of an alpha_pattern.
    up = up * (len(down) / alpha if alpha else 1)
    if name == EMBEDDING:
        down, up = up, down.t()
    yield in_memory(f"{name}.lora_a", down, nbytes=down.nbytes)
    yield in_rotary_order(in_memory(f"{name}.lora_b", up, nbytes=up.nbytes), description)
