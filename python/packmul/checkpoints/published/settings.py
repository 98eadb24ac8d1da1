"""What the files beside a checkpoint say of its quantization."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packmul._native import Error
from packmul.checkpoints.json_files import read_json

CONFIG = "config.json"
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
#: Early AutoGPTQ and AutoAWQ wrote files of their own, which name no method.
METHODS_BY_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
#: PrismML's, beside weights that need their inputs rotated.
ROTATIONS = "hadamard_packing.json"
#: All that may say how to read the weights.
FILES = (CONFIG, *METHODS_BY_FILE, ROTATIONS)

_LAYOUT_KEYS = ("checkpoint_format", "format", "weight_scale_semantics")
# As GPTQModel, AutoRound and ComfyUI name it.
_ROTATION = re.compile("rotation|hadamard|spinquant|quarot|convrot")


@dataclass(frozen=True)
class Settings:
    """A JSON object whose values are checked as they are asked for."""

    where: str
    values: Mapping[str, Any]

    def get(self, *keys: str, default: Any = None) -> Any:
        """By the first of a setting's spellings that is there."""
        return next((self.values[it] for it in keys if self.values.get(it) is not None), default)

    def choice(self, *keys: str, among: Collection[Any], default: Any = None) -> Any:
        given = {it: self.get(it) for it in keys if self.get(it) is not None} or {keys[0]: default}
        value, *others = (it.lower() if isinstance(it, str) else it for it in given.values())
        if any(it != value for it in others):  # libraries differ on which spelling counts
            raise Error(f"{self.where}: the settings {given} contradict each other")
        for allowed in among:
            if allowed == value:
                return allowed
        raise self.refusal(keys, f"packmul reads only {', '.join(map(repr, among))}")

    def size(self, *keys: str, default: int | None = None) -> int:
        """A positive integer, or -1 for a whole row."""
        value = self.get(*keys, default=default)
        if type(value) is not int or not (value > 0 or value == -1):
            raise self.refusal(keys, "it must be a positive integer")
        return value

    def sizes(self, key: str, count: int | None = None) -> tuple[int, ...]:
        value = self.get(key)
        are_sizes = isinstance(value, list) and all(type(it) is int and it > 0 for it in value)
        if not are_sizes or not value or count not in (None, len(value)):
            raise self.refusal((key,), f"it must be {count or 'some'} positive integers")
        return tuple(value)

    def section(self, key: str) -> "Settings":
        value = self.get(key, default={})
        if not isinstance(value, Mapping):
            raise self.refusal((key,), "it must be a JSON object")
        return Settings(self.where, value)

    def matches(self, pattern: str, name: str) -> bool:
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise Error(f"{self.where}: {pattern!r} is no regular expression: {error}") from None

    def of_module(self, module: str) -> "Settings":
        """GPTQModel's `dynamic` gives some layers other settings."""
        rules = self.section("dynamic")
        for pattern in rules.values:
            if not pattern.startswith("-:") and rules.matches(pattern.removeprefix("+:"), module):
                return Settings(self.where, {**self.values, **rules.section(pattern).values})
        return self

    def check_is_plain_product(self) -> None:
        """Refuses what any scheme may put around its weights."""
        for key, value in self.values.items():
            if value and _ROTATION.search(key):
                raise self.refusal((key,), "packmul does not rotate activations")
        if self.get("adapter"):
            raise self.refusal(("adapter",), "packmul adds one only through add_lora; remove it")

    def refusal(self, keys: tuple[str, ...], cause: str) -> Error:
        key = next((it for it in keys if self.get(it) is not None), None)
        found = f"{keys[0]} is missing" if key is None else f"{key} is {self.get(key)!r}"
        return Error(f"{self.where}: {found}, and {cause}")


def in_config(config: Settings) -> Settings | None:
    """The quantization that a model's configuration names."""
    for owner in (config, config.section("text_config")):
        for key in CONFIG_KEYS:
            # Only the first name is sure to mean a scheme's settings.
            values = owner.section(key).values if key == CONFIG_KEYS[0] else owner.get(key)
            if isinstance(values, Mapping) and values:
                is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")
                implied = {"quant_method": "bitsandbytes"} if is_bitsandbytes else {}
                return Settings(config.where, {**implied, **values})
    return None


def check_not_rotated(folder: Path) -> None:
    if (path := folder / ROTATIONS).is_file():
        raise Error(f"{path}: the weights need rotated activations, and packmul rotates none")


def read_config(folder: Path) -> Settings:
    path = folder / CONFIG
    return Settings(str(path), read_json(path) if path.is_file() else {})


def read_quantization(folder: Path, config: Settings) -> Settings | None:
    found = in_config(config)
    for name, method in METHODS_BY_FILE.items():
        if not (path := folder / name).is_file():
            continue
        own = Settings(str(path), {"quant_method": method, **read_json(path)})
        if found is None:
            return own
        if found.get("quant_method") in (method, own.get("quant_method")):
            # Often only the tool's own file says which layout it wrote.
            both = Settings(f"{config.where} or {name}", {**own.values, **found.values})
            for key in _LAYOUT_KEYS:
                if None not in (stated := own.get(key), found.get(key)) and stated != both.get(key):
                    raise both.refusal((key,), f"{name} says {stated!r}")
            return both
    return found
