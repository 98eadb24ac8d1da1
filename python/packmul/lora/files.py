"""Finds a LoRA's file, on this machine or on the Hub, and reads its tensors and settings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import torch

from packmul import Error
from packmul._base.text import first_few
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

PEFT_CONFIG = "adapter_config.json"
_PEFT_STEM = "adapter_model"
PEFT_WEIGHTS = (f"{_PEFT_STEM}.safetensors", f"{_PEFT_STEM}.bin")
_USUAL_STEMS = (_PEFT_STEM, "pytorch_lora_weights")
_USUAL_NAMES = [stem + suffix for suffix in (".safetensors", ".bin") for stem in _USUAL_STEMS]
_SUFFIXES = (SAFETENSORS, GGUF)
_DIFFUSERS_SETTINGS = "lora_adapter_metadata"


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
