"""What a model's folder says of its use, as a GGUF's keys: stop tokens, sampling and pooling."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from packmul import Error
from packmul.checkpoints.json_files import read_json
from packmul.converter.source import Source
from packmul.models.hub import loading
from packmul.models.language.generation import SAMPLING_KEYS
from packmul.models.language.vocabulary import PREFIX, Vocabulary

# llama.cpp's numbers, by sentence-transformers' names and the flags of its older releases.
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}


def describe_generation(source: Source, folder: Path, config: Any) -> None:
    """The tokenizer's keys must be there already."""
    path = folder / "generation_config.json"
    settings = read_json(path) if path.is_file() else {}
    source.metadata.update(_sampling_keys(settings, path))
    size = source.count("vocab_size")
    ends = [getattr(it, "eos_token_id", None) for it in (config, config.get_text_config())]
    stops = _ids([settings.get("eos_token_id"), *ends], size, folder)
    # A GGUF's model may stop only at tokens that llama.cpp knows by their text, and have no EOS.
    if stops and (_ids(ends, size, folder) or stops[0] not in _known_stops(source)):
        source.metadata.setdefault(PREFIX + "eos_token_id", stops[0])
    _describe_stops(source, stops)
    if suppressed := _ids([settings.get("suppress_tokens")], size, folder):
        source.metadata[PREFIX + "suppress_tokens"] = suppressed


def _ids(settings: list[Any], size: int, folder: Path) -> list[int]:
    listed = (it for value in settings for it in (value if isinstance(value, list) else [value]))
    ids = [it for it in listed if it is not None]
    for index in ids:
        if not isinstance(index, int | float) or index % 1 != 0:
            raise Error(f"{folder}: a stop or suppressed token must be an id, not {index!r:.60}")
    return list(dict.fromkeys(int(it) for it in ids if 0 <= it < size))


def _sampling_keys(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    stated = {name: settings[name] for name in SAMPLING_KEYS if settings.get(name) is not None}
    for name, value in stated.items():
        if not isinstance(value, int | float) or not math.isfinite(value) or abs(value) >= 2**31:
            raise Error(f"{path}: {name} must be a number, not {value!r:.60}")
    # Left unsaid, llama.cpp samples at a temperature of its own.
    if settings.get("do_sample"):
        stated.setdefault("temperature", 1.0)
    elif settings.get("do_sample") is False:
        stated["temperature"] = 0.0
    return {
        key: np.int32(stated[name]) if kind is int else float(stated[name])
        for name, (key, kind) in SAMPLING_KEYS.items()
        if name in stated
    }


def _known_stops(source: Source) -> list[int]:
    return Vocabulary(source.metadata, source.count("vocab_size")).stops_in_llama_cpp()


def _describe_stops(source: Source, stops: list[int]) -> None:
    """llama.cpp has three keys for them, and knows the usual ones by their text."""
    metadata, known = source.metadata, _known_stops(source)
    others = [index for index in stops if index not in known]
    for role, index in zip(("eot", "eom"), others, strict=False):
        metadata[f"{PREFIX}{role}_token_id"] = index
    if len(stops) > 1 or others:
        metadata[PREFIX + "eos_token_ids"] = stops
    if others[2:]:
        source.notes.append(
            f"llama.cpp has no key for the stop tokens {others[2:]}; packmul stops at them."
        )


def pooling_type(folder: Path, notes: list[str]) -> int | None:
    """Of a sentence-transformers model, if llama.cpp can then give the same embeddings."""
    path = folder / "modules.json"
    if not path.is_file():
        return None
    with loading("the modules of", str(folder)):
        modules = json.loads(path.read_bytes())
        places = {it["type"].rpartition(".")[2]: folder / it["path"] for it in modules}
    if "Pooling" not in places:
        return None
    settings = read_json(places["Pooling"] / "config.json")
    flags = (key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True)
    named = settings.get("pooling_mode") or [
        _POOLING_FLAGS.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in settings
    ]
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    others = sorted(places.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or mode not in _POOLING_TYPES:
        part = f"module {others[0]}" if others else f"pooling by {mode}"
        notes.append(f"The file lacks this model's {part}, so it gives only tokens' embeddings.")
        return None
    return _POOLING_TYPES[mode]
