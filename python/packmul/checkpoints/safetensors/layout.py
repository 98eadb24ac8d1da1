"""The keys under which a packed or tied tensor is stored, and what describes it.

A description is a tensor and not metadata, because libraries that shard, rename and reload state
dicts pass on only the tensors.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from packmul._base import state_versions
from packmul._base.errors import prefixed
from packmul._native import Error

#: The `quant_method` in a saved model's configuration.
METHOD = "packmul"
VERSION = 1
VERSION_KEY = "packmul.version"
#: Lists the metadata's keys whose values are not strings, and so are stored as JSON.
JSON_KEYS = "packmul.json_keys"
#: The same in all shards of one save: a digest of their contents.
SAVE_ID = "packmul.save_id"

SUFFIX = ".packmul"
#: What each part of a packed weight adds to its name. The blocks have the name itself, so that a
#: loader that does not know them fails on their shape.
PART_SUFFIXES = {"blocks": ""} | {
    it: f"{SUFFIX}.{it}" for it in ("delta", "down", "up", "gains", "input_scale", "input_order")
}
LONGEST_DESCRIPTION = 1 << 20


@dataclass(frozen=True)
class Stored:
    """How one tensor of a state dict is stored."""

    #: The key of each part. A plain tensor has only its "values".
    keys: Mapping[str, str]
    #: What `packmul.tensor.state` says of a packed weight.
    header: dict[str, Any] | None = None


def is_reserved(key: str) -> bool:
    return key.endswith((SUFFIX, *filter(None, PART_SUFFIXES.values())))


def check_version(version: object) -> None:
    if str(version) != str(VERSION):
        raise Error(
            f"it was saved in version {version!r} of packmul's safetensors layout, and this "
            f"release reads up to version {VERSION}. Upgrade packmul."
        )


def describe_tie(owner: str) -> bytes:
    return _encoded({"tied": owner})


def describe_weight(name: str, header: dict[str, Any], keys: Mapping[str, str]) -> bytes:
    """A part under its usual key is listed without it, so that the weight can be renamed."""
    parts = {part: None if key == name + PART_SUFFIXES[part] else key for part, key in keys.items()}
    return _encoded({"weight": header, "parts": parts})


def find_tensors(keys: Collection[str], read: Callable[[str], bytes]) -> dict[str, Stored]:
    """The tensors that the keys make up. Tied names get the same object."""
    described: dict[str, Stored | str] = {}
    for key in keys:
        if key.endswith(SUFFIX):
            name = key.removesuffix(SUFFIX)
            with prefixed(f"tensor {name!r}: "):
                described[name] = _decoded(name, read(key), keys)
    found = {name: it for name, it in described.items() if isinstance(it, Stored)}
    used = {key for stored in found.values() for key in stored.keys.values()}
    for key in keys:
        if key not in used and not key.endswith(SUFFIX):
            if is_reserved(key) or key in described:
                raise Error(f"tensor {key!r} is not among the parts of any packed weight")
            found[key] = Stored({"values": key})
    ties = {name: owner for name, owner in described.items() if isinstance(owner, str)}
    for name, owner in ties.items():
        if owner not in found:
            raise Error(f"tensor {name!r} is tied to {owner!r}, which is missing")
    return found | {name: found[owner] for name, owner in ties.items()}


def _encoded(description: dict[str, Any]) -> bytes:
    return json.dumps({"version": VERSION} | description, separators=(",", ":")).encode()


def _decoded(name: str, text: bytes, keys: Collection[str]) -> Stored | str:
    """A packed weight, or the name of the tensor that this one is tied to."""
    try:
        description = json.loads(text)
        check_version(description["version"])
        if "tied" in description:
            return str(description["tied"])
        header, parts = dict(description["weight"]), description["parts"]
        state_versions.check_version(header["version"])
        own = {part: name + PART_SUFFIXES[part] for part in ("blocks", *parts)}
        stored = Stored({part: str(parts[part] or key) for part, key in own.items()}, header)
    except Error:
        raise
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise Error(f"its description is damaged ({type(error).__name__}: {error})") from None
    for key in stored.keys.values():
        if key not in keys:
            raise Error(f"its part {key!r} is missing")
    return stored
