"""Reaches transformers, an optional dependency, and turns its failures into clear errors."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import cause_of
from packmul.checkpoints import Checkpoint, load
from packmul.checkpoints.folder import HUB_OPTIONS, Folder, find_all
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published import settings
from packmul.checkpoints.source import find_place, starts_as_gguf

_GENERATION = "generation_config.json"
#: These are fetched first, since transformers does without a file that the Hub fails to give.
MODEL_SETTINGS = (_GENERATION, "adapter_config.json", settings.ROTATIONS)
_CHECKPOINT_SUFFIXES = {".safetensors", ".bin"}
_CONFIG_OPTIONS = (*HUB_OPTIONS, "code_revision", "proxies", "subfolder", "trust_remote_code")

# Limits on a configuration's counts, each of which makes transformers build so many objects.
MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 16

_LIMITS = {
    r"(^|_)(n_layer|layers|blocks|depths?|stages|codebooks|quantizers)$": MOST_LAYERS,
    r"(^|_)(experts|n_head|heads)$": MOST_EXPERTS,
    r"^_?num_labels$": 1 << 20,
}


def import_transformers() -> Any:
    return import_optional("transformers", "loading a model")


def is_gguf(name_or_path: object, options: Mapping[str, Any]) -> bool:
    """Whether it is a GGUF file, or a folder or repository whose only weights are such files."""
    if options.get("gguf_file") is not None:
        return True
    if not isinstance(name_or_path, str | os.PathLike) or name_or_path == "":
        return False
    path, subfolder = Path(os.path.expanduser(name_or_path)), options.get("subfolder")
    if os.path.isdir(path / (subfolder or "")):
        path /= subfolder or ""
        suffixes = {file.suffix.lower() for file in path.iterdir()}
        is_checkpoint = (path / "config.json").is_file() and suffixes & _CHECKPOINT_SUFFIXES
        return ".gguf" in suffixes and not is_checkpoint
    if os.path.isfile(path) and path.suffix.lower() != ".gguf":
        # Ollama keeps its models under their hashes.
        return starts_as_gguf(path)
    # By custom, a repository of such files ends in -GGUF. A tag, as in :Q4_K_M, picks one.
    has_tag = ":" in path.name and not os.path.exists(path)
    if has_tag or path.name.lower().endswith((".gguf", "-gguf")):
        return True
    return _holds_only_ggufs(folder_of(name_or_path, options))


def _holds_only_ggufs(folder: Folder) -> bool:
    import_transformers()  # before a download that would be of no use without it
    # Listing takes a request that the cache cannot answer, which a checkpoint is spared.
    if folder.find(settings.CONFIG):
        return False
    try:
        suffixes = {Path(name).suffix.lower() for name in folder.names()}
    except Error:  # a cached tokenizer needs no list, and all else fails on the file that it lacks
        return False
    return ".gguf" in suffixes and not suffixes & _CHECKPOINT_SUFFIXES


def open_gguf(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> Checkpoint:
    """Opens the file, and removes from `options` those that say where it is."""
    import_transformers()  # before a download that would be of no use without it
    place = {name: options.pop(name) for name in (*HUB_OPTIONS, "subfolder") if name in options}
    if isinstance(config := options.get("config"), str | os.PathLike):
        # Another repository has other revisions and folders.
        own = ("subfolder",) if config == name_or_path else ("subfolder", "revision")
        shared = {name: value for name, value in place.items() if name not in own}
        is_trusted = bool(options.get("trust_remote_code"))
        options["config"] = load_config(
            checked_source(config), trust_remote_code=is_trusted, **shared
        )
    return load(name_or_path, options.pop("gguf_file", None), **place)


def checked_source(name_or_path: str | os.PathLike[str]) -> str:
    """The folder or Hub name, as transformers takes it."""
    folder_of(name_or_path, {})
    return os.path.expanduser(name_or_path)


def folder_of(source: str | os.PathLike[str], options: Mapping[str, Any]) -> Folder:
    folder, name, _ = find_place("the model", source, None, options, needs_owner=False)
    if name is not None:
        raise Error(
            f"{os.fspath(source)!r} is a file, but no GGUF; give the folder with the model's "
            "config.json"
        )
    return folder


@contextmanager
def loading(what: str, source: str) -> Iterator[None]:
    """Names what was being loaded in any failure: each layer below raises its own types."""
    try:
        yield
    except Exception as error:
        raise Error(f"cannot load {what} {source!r}: {cause_of(error)}") from error


@contextmanager
def without_loading_bar(*, when: bool) -> Iterator[None]:
    """Hides transformers' bar for the weights, which would overwrite packmul's own progress."""
    set_hook = getattr(import_transformers().logging, "set_tqdm_hook", None)
    if not when or set_hook is None:
        yield
        return

    def hide(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if options.get("desc") == "Loading weights":
            options = options | {"disable": True}
        return previous(factory, args, options) if previous else factory(*args, **options)

    previous = set_hook(hide)
    try:
        yield
    finally:
        set_hook(previous)


def load_config(source: str, **options: Any) -> Any:
    """The model's configuration, fetched with its other settings and without its weights."""
    transformers = import_transformers()
    check_counts(options, "the options")
    given = options.get("config")
    owner = os.fspath(given) if isinstance(given, str | os.PathLike) else source
    is_file = os.path.isfile(owner)
    files = [Path(owner)] if is_file else find_all(folder_of(owner, options), [settings.CONFIG])
    for path in find_all(folder_of(source, options), MODEL_SETTINGS):
        settings.check_not_rotated(path.parent)
        if path.name == _GENERATION and options.get("generation_config") is None:
            read_json(path, for_transformers=True)
    if isinstance(given, transformers.PretrainedConfig):
        return given
    folder = Path(source, options.get("subfolder") or "")
    if folder.is_dir() and given is None and not files:
        raise Error(f"the folder {str(folder)!r} holds no config.json, so it is not a model")
    for path in files:
        # transformers' own errors for a damaged file name neither the place nor the setting.
        stored = settings.Settings(str(path), read_json(path, for_transformers=True))
        settings.in_config(stored)
        check_counts(stored.values, stored.where)
    hub_options = {key: options[key] for key in _CONFIG_OPTIONS if key in options}
    # Left unset, transformers stops to ask on stdin.
    hub_options.setdefault("trust_remote_code", False)
    what = "the model" if folder.is_dir() else "a folder or hub model named"
    with loading(what, source):
        return transformers.AutoConfig.from_pretrained(owner, **hub_options)


def model_class(config: Any, *, trust_remote_code: bool = False) -> Any:
    """The class that loads the checkpoint with the head that it was saved with."""
    transformers = import_transformers()
    architectures = config.architectures or []
    if trust_remote_code:
        for auto_name, reference in getattr(config, "auto_map", {}).items():
            if auto_name.startswith("AutoModel") and reference.rpartition(".")[2] in architectures:
                return getattr(transformers, auto_name)
    for name in architectures:
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named

    # Older checkpoints name a class that has since been renamed, or none.
    kind = type(config)
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[kind]
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    return transformers.AutoModel


def is_transformers_model(model: nn.Module) -> bool:
    # A model can be one only if its base class is loaded, so there is no need to import it.
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def check_counts(settings: Mapping[str, Any], where: str) -> None:
    """Also those of the model's parts, such as `text_config`."""
    waiting: list[tuple[object, Any]] = list(settings.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, Mapping):
            # Their keys are the user's words.
            waiting += [] if key in ("label2id", "vocab") else value.items()
        elif isinstance(value, list | tuple):
            waiting += [(key, it) for it in value]
        elif isinstance(value, int | float) and value > MOST_LAYERS:
            for pattern, most in _LIMITS.items():
                if value > most and re.search(pattern, str(key)):
                    raise Error(f"{where}: {key} is {value:,}, and packmul reads at most {most:,}")


def empty_model(config: Any, options: dict[str, Any], *, trust_remote_code: bool = False) -> Any:
    """On the meta device, for a file to fill."""
    with loading("the model", config.name_or_path), torch.device("meta"):
        kind = model_class(config, trust_remote_code=trust_remote_code)
        if hasattr(kind, "_from_config"):
            model = kind._from_config(config, **options)
        else:
            model = kind.from_config(config, trust_remote_code=trust_remote_code, **options)
    if options["dtype"] == torch.float16:
        # T5's activations overflow float16 in these layers.
        for name, module in model.named_modules():
            if name.rpartition(".")[2] in (model._keep_in_fp32_modules or ()):
                module.float()
    if options["dtype"] != torch.float32:
        # Such as the biases by which a router chooses experts.
        parts = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and any(f".{part}." in f".{name}." for part in parts):
                tensor.data = tensor.data.float()
    return model
