"""The files that make up one model: by an index, or by the numbers in their names."""

import re
from pathlib import Path

from packmul._native import Error
from packmul.checkpoints.json_files import read_json

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})((?:\.\w+)?\.safetensors|\.gguf)", re.ASCII | re.DOTALL)
USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
INDEX_SUFFIX = ".index.json"
INDEX_NAMES = tuple(name + INDEX_SUFFIX for name in USUAL_NAMES)


def shards_of(path: Path) -> list[Path]:
    """All the files of the model that a safetensors file belongs to."""
    shards = [path.with_name(name) for name in shard_names(path)]
    for shard in shards:
        if not shard.exists():
            raise Error(f"cannot read {str(path)!r}: its part {shard.name!r} is missing.")
    return shards


def shard_names(path: Path) -> list[str]:
    """An index counts first: gpt-oss numbers its shards from 0, and DeepSeek with six digits."""
    if path.name not in USUAL_NAMES:
        for index in map(path.with_name, INDEX_NAMES):
            if index.is_file() and path.name in (names := listed_in(index)):
                return names
    return numbered_parts(path.name)


def listed_in(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise Error(f"{index}: weight_map must map tensors to files in the same folder")
    return sorted(set(names))


def set_name(name: str) -> str | None:
    """What the numbered parts of one model have in common, or None for any other file."""
    return match.expand(r"\1-of-\3\4") if (match := PART.fullmatch(name)) else None


def numbered_parts(name: str) -> list[str]:
    """The names of all the parts that `name` is one of."""
    match = PART.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, ending = match.groups()
    return [f"{stem}-{it:05}-of-{count}{ending}" for it in range(1, int(count) + 1)]
