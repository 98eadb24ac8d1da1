"""Finds the files of the input, on disk or on the Hub."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from packmul import Error
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published.settings import ROTATIONS, check_not_rotated
from packmul.checkpoints.shards import INDEX_NAMES, INDEX_SUFFIX, USUAL_NAMES, listed_in
from packmul.checkpoints.side_files import import_hub
from packmul.converter.safetensors import refuse_quantized_config
from packmul.lora.files import PEFT_CONFIG, PEFT_WEIGHTS
from packmul.models.counts import check_counts
from packmul.models.hub import MODEL_SETTINGS, TOKENIZER_FILES, loading, side_files

_PIPELINE = "is a pipeline of several models; name one, as in --file transformer"
_PATTERNS = (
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


def read_config(folder: Path) -> dict[str, Any] | None:
    check_not_rotated(folder)
    path = folder / "config.json"
    if not path.is_file():
        return None
    config = read_json(path)
    refuse_quantized_config(config, str(path))
    check_counts(config, str(path))
    return config


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """What can only be a path is never sent to the Hub."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    is_path = source.startswith((".", "~", "/")) or source.endswith(("/", ".gguf", ".safetensors"))
    return bool(source) and not is_path and source.count("/") <= 1


def download(repository: str, inside: str, revision: str | None) -> Path:
    """Fetches one safetensors file, or the model in one folder of a repository."""
    hub = import_hub()

    def fetch(*names: str) -> Path:
        # Patterns, unlike a listing, are also answered from the cache when offline.
        with loading("a folder or Hub model named", repository):
            patterns = [f"{inside}/{name}" if inside else name for name in names]
            return Path(
                hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
            )

    if inside.endswith(".safetensors"):
        side_files(
            repository, [ROTATIONS], {"revision": revision, "subfolder": Path(inside).parent}
        )
        with loading(f"{inside!r} from", repository):
            return Path(hub.hf_hub_download(repository, inside, revision=revision))
    # A quantized model is refused before its weights are fetched.
    folder = fetch("config.json", "model_index.json", ROTATIONS, *INDEX_NAMES) / inside
    named = _named_weights(folder)
    if named is not None:
        fetch(named)
    sharded = [folder / name for name in ([named] if named else INDEX_NAMES)]
    indices = (it for it in sharded if it.name.endswith(INDEX_SUFFIX) and it.is_file())
    weights = next(map(listed_in, indices), [named] if named else list(USUAL_NAMES))
    if (folder / "model_index.json").is_file():
        raise Error(f"{repository} {_PIPELINE}")
    fetch(*weights, *_PATTERNS)
    # In an outage, patterns give whatever the cache happens to hold.
    side_files(repository, _SETTINGS, {"revision": revision, "subfolder": inside})
    if not any((folder / name).is_file() for name in weights):
        if (folder / PEFT_CONFIG).is_file():
            fetch(*PEFT_WEIGHTS)
            return folder
        raise Error(f"{repository} has no {Path(inside, weights[0])}; name a file with --file")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model in a folder."""
    if (named := _named_weights(folder)) is not None:
        path = folder / named
        if not path.is_file():
            raise Error(f"{path} is missing; config.json names it")
        return _existing_shards(path) if named.endswith(INDEX_SUFFIX) else [path]
    for name in USUAL_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / (name + INDEX_SUFFIX)).is_file():
            return _existing_shards(index)
    indices, files = (sorted(folder.glob(f"*.safetensors{end}")) for end in (INDEX_SUFFIX, ""))
    if len(indices) == 1:
        return _existing_shards(indices[0])
    if len(files) == 1 and "-of-" not in files[0].name:
        return files
    if (folder / "model_index.json").is_file():
        raise Error(f"{folder} {_PIPELINE}")
    if files:
        raise Error(f"{folder} has no index to say which of its safetensors files are the model")
    raise Error(
        f"{folder} holds no model in safetensors; name a file in it with --file, or save a "
        "PyTorch pickle as safetensors first"
    )


def _named_weights(folder: Path) -> str | None:
    """The file or index that transformers would read in place of the usual one."""
    name = (read_config(folder) or {}).get("transformers_weights")
    if name is None or (isinstance(name, str) and Path(name).name == name):
        return name
    raise Error(f"{folder / 'config.json'}: transformers_weights must name a file beside it")


def _existing_shards(index: Path) -> list[Path]:
    paths = [index.parent / name for name in listed_in(index)]
    for path in paths:
        if not path.is_file():
            raise Error(f"{path} is missing; {index.name} lists it")
    return paths
