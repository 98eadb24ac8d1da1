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


@dataclass(frozen=True)
class Settings:
    """A JSON object whose values are checked as they are asked for."""

    where: str
    values: Mapping[str, Any]

    def get(self, *keys: str, default: Any = None) -> Any:
        """By the first of a setting's spellings that is there."""
        return next((self.values[it] for it in keys if self.values.get(it) is not None), default)

    def choice(self, *keys: str, among: Collection[Any], default: Any = None) -> Any:
        value = self.get(*keys, default=default)
        value = value.lower() if isinstance(value, str) else value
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


def read_config(folder: Path) -> Settings:
    path = folder / CONFIG
    return Settings(str(path), read_json(path) if path.is_file() else {})


def read_quantization(folder: Path, config: Settings) -> Settings | None:
    found = in_config(config)
    for name, method in METHODS_BY_FILE.items():
        path = folder / name
        if path.is_file() and (found is None or found.get("quant_method") == method):
            # Only the tool's own file may say which layout it wrote.
            values = {"quant_method": method, **read_json(path), **(found.values if found else {})}
            return Settings(f"{config.where} or {name}" if found else str(path), values)
    return found
