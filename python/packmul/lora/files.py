"""Finds a LoRA's file, on this machine or on the Hub, and reads its tensors and settings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import torch

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import cause_of
from packmul.checkpoints.json_files import parse_json
from packmul.checkpoints.side_files import cache_says_exists, fetch_if_there, import_hub, is_offline
from packmul.checkpoints.source import REPOSITORY, PathLike, check_no_revision, checked_path
from packmul.lora.problems import some

PEFT_CONFIG = "adapter_config.json"
_PEFT_STEM = "adapter_model"
PEFT_WEIGHTS = (f"{_PEFT_STEM}.safetensors", f"{_PEFT_STEM}.bin")
_USUAL_STEMS = (_PEFT_STEM, "pytorch_lora_weights")
_USUAL_NAMES = [stem + suffix for suffix in (".safetensors", ".bin") for stem in _USUAL_STEMS]
_SUFFIXES = (".safetensors", ".gguf")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_DIFFUSERS_SETTINGS = "lora_adapter_metadata"


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, Any]
    settings: Mapping[str, Any]
    """The fields of PEFT's LoraConfig. diffusers puts a component's name before each."""


def locate(source: PathLike, filename: PathLike | None, hub_options: dict[str, Any]) -> Path:
    """The file of weights. What exists here, or can only be a path, never goes to the Hub."""
    path = checked_path("the source", source)
    name = None if filename is None else checked_path("filename", filename).as_posix()
    if os.path.exists(path):
        check_no_revision(path, hub_options)
    if os.path.isdir(path):
        path /= name or "."
        return path / _only_lora(os.listdir(path)) if os.path.isdir(path) else path
    if os.path.exists(path):
        if name is not None:
            raise Error(f"it is no folder, so it cannot hold {name!r}")
        return path
    is_file = name is None and path.suffix.lower() in _SUFFIXES + _PICKLE_SUFFIXES
    if not isinstance(source, str) or is_file or not REPOSITORY.fullmatch(source):
        raise Error("there is no such file or folder")
    try:
        return _download(source, name, hub_options)
    except Error:
        raise
    except Exception as error:  # each layer of the client raises its own types
        raise Error(f"it is no folder, and the Hub did not give it: {cause_of(error)}") from error


def default_name(source: PathLike, filename: PathLike | None) -> str:
    """What tells this LoRA from others: its file's name, or else its folder's or repository's."""
    inner = "" if filename is None else checked_path("filename", filename)
    path = PurePath(os.path.abspath(source), inner)
    if path.suffix.lower() not in _SUFFIXES + _PICKLE_SUFFIXES:
        return path.name
    return path.parent.name if path.stem in _USUAL_STEMS else path.stem


def read(path: Path) -> Contents:
    is_pickle = path.suffix.lower() in _PICKLE_SUFFIXES
    contents = _read_pickle(path) if is_pickle else _read_safetensors(path)
    config = path.with_name(PEFT_CONFIG)
    if path.stem == _PEFT_STEM and config.exists():
        return Contents(contents.tensors, parse_json(config.read_bytes(), PEFT_CONFIG))
    return contents


def _only_lora(names: Iterable[str]) -> str:
    # macOS keeps a file's attributes in a hidden one with the same ending.
    visible = sorted(name for name in names if not PurePath(name).name.startswith("."))
    found = [name for name in _USUAL_NAMES if name in visible][:1]
    found = found or [name for name in visible if name.lower().endswith(_SUFFIXES)]
    if not found:
        raise Error("it holds no .safetensors or .gguf file")
    if len(found) > 1:
        raise Error(f"choose one of its files with filename=: {some([*map(repr, found)])}")
    return found[0]


def _download(repository: str, name: str | None, options: dict[str, Any]) -> Path:
    is_file = name is not None and name.lower().endswith(_SUFFIXES + _PICKLE_SUFFIXES)
    name = name if name and is_file else _choose(repository, PurePosixPath(name or ""), options)
    path = Path(import_hub().hf_hub_download(repository, name, **options))
    if path.stem == _PEFT_STEM:
        config = str(PurePosixPath(name).with_name(PEFT_CONFIG))
        fetch_if_there(repository, [config], options)
        # PEFT writes one for every adapter, so a cache without it is incomplete.
        if is_offline(options) and cache_says_exists(repository, config, options) is None:
            raise Error(f"{config!r}, which sets its strength, is not in the Hub's cache")
    return path


def _choose(repository: str, folder: PurePosixPath, options: dict[str, Any]) -> str:
    # Unlike a list of files, these are also answered from the cache.
    for usual in _USUAL_NAMES:
        if fetch_if_there(repository, [name := str(folder / usual)], options):
            return name
    if options.get("local_files_only"):
        raise Error("it is no folder, and the Hub's cache has no file of a usual name for it")
    asked = {key: options.get(key) for key in ("revision", "token")}
    names = import_hub().list_repo_files(repository, **asked)
    if str(folder) in names:  # a file with another ending
        return str(folder)
    return _only_lora(name for name in names if folder in PurePosixPath(name).parents)


def _read_safetensors(path: Path) -> Contents:
    safetensors = import_optional("safetensors", "reading a LoRA")
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            settings = (file.metadata() or {}).get(_DIFFUSERS_SETTINGS)
    except safetensors.SafetensorError as error:
        raise Error(f"{path.name!r} is no whole safetensors file: {cause_of(error)}") from error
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
