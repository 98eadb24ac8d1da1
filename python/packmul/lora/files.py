"""Finds a LoRA's file, on this machine or on the Hub, and reads its tensors and settings."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from packmul import Error, PackedTensor
from packmul._base.text import first_few
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.json_files import parse_json
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.checkpoints.source import (
    GGUF,
    PICKLE_ENDINGS,
    SAFETENSORS,
    PathLike,
    Place,
    checked_path,
    find_place,
    only_model,
)
from packmul.lora.layers import Layers
from packmul.models.architectures import architecture_named
from packmul.models.hub import is_transformers_model
from packmul.models.language.hparams import EMBEDDING
from packmul.models.language.names import halves_from_pairs, name_table

PEFT_CONFIG = "adapter_config.json"
_PEFT_STEM = "adapter_model"
PEFT_WEIGHTS = (f"{_PEFT_STEM}.safetensors", f"{_PEFT_STEM}.bin")
_USUAL_STEMS = (_PEFT_STEM, "pytorch_lora_weights")
_USUAL_NAMES = [stem + suffix for suffix in (".safetensors", ".bin") for stem in _USUAL_STEMS]
_SUFFIXES = (SAFETENSORS, GGUF)
_DIFFUSERS_SETTINGS = "lora_adapter_metadata"

_GGUF_FACTOR = re.compile(r"(.+\.weight)\.lora_([ab])")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, Any]
    settings: Mapping[str, Any]
    """The fields of PEFT's LoraConfig. diffusers puts a component's name before each."""


def locate(source: PathLike, filename: PathLike | None, hub_options: dict[str, Any]) -> Path:
    """The file of weights."""
    return fetch(find_place("the LoRA", source, filename, hub_options))


def fetch(place: Place) -> Path:
    folder, name, tag = place
    # Unlike a list of files, the usual names are also answered from the cache in an outage.
    name = name or (None if tag else next(filter(folder.find, _USUAL_NAMES), None))
    name = name or (only_model(folder, [GGUF], tag) if tag else _only_lora(folder.names()))
    path = folder.fetch(name)
    if path.stem == _PEFT_STEM:
        # PEFT writes one for every adapter, and it sets the strength.
        folder.find(str(PurePosixPath(name).with_name(PEFT_CONFIG)), is_usual=True)
    return path


def default_name(source: PathLike, filename: PathLike | None) -> str:
    """What tells this LoRA from others: its file's name, or else its folder's or repository's."""
    inner = "" if filename is None else checked_path("filename", filename)
    path = PurePath(os.path.abspath(source), inner)
    if path.suffix.lower() not in _SUFFIXES + PICKLE_ENDINGS:
        return path.name
    return path.parent.name if path.stem in _USUAL_STEMS else path.stem


def read(path: Path) -> Contents:
    is_pickle = path.suffix.lower() in PICKLE_ENDINGS
    contents = _read_pickle(path) if is_pickle else _read_safetensors(path)
    config = path.with_name(PEFT_CONFIG)
    if path.stem == _PEFT_STEM and config.exists():
        return Contents(contents.tensors, parse_json(config.read_bytes(), PEFT_CONFIG))
    return contents


def _only_lora(names: Iterable[str]) -> str:
    found = [name for name in names if name.lower().endswith(_SUFFIXES)]
    if not found:
        raise Error("it holds no .safetensors or .gguf file")
    if len(found) > 1:
        raise Error(f"choose one of its files with filename=: {first_few([*map(repr, found)])}")
    return found[0]


def _read_safetensors(path: Path) -> Contents:
    with SafetensorsCheckpoint(SafetensorsHeader([path])) as file:
        tensors, settings = dict(file), file.metadata.get(_DIFFUSERS_SETTINGS)
    return Contents(tensors, parse_json(settings, _DIFFUSERS_SETTINGS) if settings else {})


def _read_pickle(path: Path) -> Contents:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # PyTorch's own message advises running the pickle's code.
        raise Error(f"{path.name!r} is damaged, or holds more than tensors") from error
    if not isinstance(tensors, Mapping):
        raise Error(f"{path.name!r} holds a {type(tensors).__name__}, not a state dict")
    return Contents(tensors, {})


def read_gguf(path: Path, layers: Layers | None) -> Contents:
    """Gives llama.cpp's adapter PEFT's names and row order."""
    with Checkpoint(path) as file:
        metadata = file.metadata
        if metadata.get("adapter.type") != "lora":
            raise Error("it is a GGUF file, but its adapter.type is not 'lora'")
        if "adapter.alora.invocation_tokens" in metadata:
            raise Error("it acts only after certain tokens, which is no plain LoRA")
        if layers is None or not is_transformers_model(layers.model):
            raise Error("llama.cpp's adapters are for a transformers model")
        stored_name = name_table(layers.model, file)
        own_names = {stored_name(f"{name}.weight"): name for name in layers.modules}
        is_rotated = architecture_named(metadata["general.architecture"]).rotates_neighbours

        tensors = {}
        for key, stored in file.items():
            value = stored.dequantize() if isinstance(stored, PackedTensor) else stored
            match = _GGUF_FACTOR.fullmatch(key)
            if match is None or value.ndim != 2:
                tensors[key] = value
                continue
            weight, letter = match[1], match[2].upper()
            layer = own_names.get(weight, weight)
            if weight == EMBEDDING:
                tensors[f"{layer}.lora_embedding_{letter}"] = value.t() if letter == "A" else value
                continue
            if is_rotated and letter == "B":
                value = _in_transformers_order(weight, value, layers.model.config)
            tensors[f"{layer}.lora_{letter}.weight"] = value
    # For llama.cpp an alpha of 0 is none.
    alpha = metadata.get("adapter.lora.alpha")
    return Contents(tensors, {"lora_alpha": alpha} if alpha else {})


def _in_transformers_order(weight: str, up: Tensor, config: Any) -> Tensor:
    """Only the rows of queries and keys are in another."""
    setting = _HEADS.get(weight.split(".")[-2])
    if setting is None or len(up) % (2 * getattr(config, setting)):
        return up
    return halves_from_pairs(getattr(config, setting), up)
