"""Finds the files of the input, on disk or on the Hub."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from packmul import Error
from packmul.checkpoints.folder import Folder, LocalFolder, find_all
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published import schemes
from packmul.checkpoints.published.settings import (
    CONFIG,
    ROTATIONS,
    Settings,
    check_not_rotated,
    in_config,
)
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.source import (
    GGUF,
    SAFETENSORS,
    PathLike,
    fetch_model,
    find_place,
    only_model,
    transformers_weights,
)
from packmul.lora import files
from packmul.models.hub import MODEL_SETTINGS, check_counts
from packmul.models.tokenizers import TOKENIZER_FILES

_PATTERNS = (
    CONFIG,
    "tokenizer*",
    "spiece.model",
    "vocab.*",
    "merges.txt",
    "*chat_template*",
    "*Pooling/*.json",
)
# The last three are sentence-transformers'.
_SETTINGS = (
    *MODEL_SETTINGS,
    *TOKENIZER_FILES,
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
_PICKLED_MODEL = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?")


def find_input(source: PathLike, filename: str | None, revision: str | None) -> Path:
    """A GGUF, a safetensors file, or a model's or an adapter's folder, on this machine."""
    options = {"revision": revision}
    place = find_place("convert", source, filename or None, options, needs_owner=False)
    folder, name, tag = place
    if name in files.PEFT_WEIGHTS:
        return files.fetch(place)
    if name is not None or tag is not None or _holds_only_gguf(folder):
        name = name or only_model(folder, [GGUF], tag)
        fetch_model(folder, name)
        if (path := folder.fetch(name)).exists():
            return path
        raise Error(f"{path}: there is no such file or folder")
    for found in find_all(folder, (ROTATIONS, CONFIG)):
        read_config(found.parent)  # an unknown scheme is refused before the weights are fetched
    if transformers_weights(folder) is None and folder.find(files.PEFT_CONFIG) is not None:
        return files.fetch(place).parent
    first = _weights_in(folder)[0]
    if first.suffix.lower() == GGUF:
        return first
    find_all(folder, _SETTINGS)
    return folder.fetch_matching(_PATTERNS)


def _holds_only_gguf(folder: Folder) -> bool:
    """The settings beside such a file are those of the model that it was made from."""
    names = folder.names() if isinstance(folder, LocalFolder) else []
    has_others = any(it.endswith(SAFETENSORS) or it in files.PEFT_WEIGHTS for it in names)
    has_others = has_others or any(map(_PICKLED_MODEL.fullmatch, names))
    return not has_others and any(it.lower().endswith(GGUF) for it in names)


def read_config(folder: Path) -> dict[str, Any] | None:
    check_not_rotated(folder)
    path = folder / CONFIG
    if not path.is_file():
        return None
    config = read_json(path)
    named = in_config(Settings(str(path), config))
    if named is not None and named.get("quant_method") != layout.METHOD:
        schemes.named_by(named)
    check_counts(config, str(path))
    return config


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model in a folder."""
    paths = _weights_in(LocalFolder(folder))
    for path in paths:
        if not path.is_file():
            raise Error(f"{path} is missing, and the model's other files name it")
    return paths


def _weights_in(folder: Folder) -> list[Path]:
    if (name := transformers_weights(folder)) is None:
        if folder.find("model_index.json") is not None:
            raise Error(
                f"{folder} is a pipeline of several models; name one, as in --file transformer"
            )
        try:
            name = only_model(folder, (SAFETENSORS, GGUF))
            # That is what transformers loads, so the other file may be an older model, or a part.
            if pickle := next(filter(_PICKLED_MODEL.fullmatch, folder.names()), None):
                raise Error(f"{folder} has its model in {pickle!r}, and {name!r} may be another.")
        except Error as error:
            raise Error(
                f"{error} Name a file with --file; save a PyTorch pickle as safetensors first."
            ) from error
    return fetch_model(folder, name)
