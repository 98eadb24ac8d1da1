"""What a file says of its model, checked as it is asked for."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from packmul import Error
from packmul.checkpoints import Checkpoint
from packmul.models.hub import MOST_LAYERS
from packmul.models.language.vocabulary import PREFIX, Vocabulary

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


class Hyperparameters:
    """Keys are given without the architecture's name, which they start with in the file."""

    def __init__(self, tensors: Checkpoint) -> None:
        self.tensors = tensors
        self.architecture = str(tensors.metadata.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        return self.tensors.metadata.get(f"{self.architecture}.{key}", default)

    def own_keys(self) -> list[str]:
        start = f"{self.architecture}."
        return [key.removeprefix(start) for key in self.tensors.metadata if key.startswith(start)]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        # Some writers repeat the value for each layer.
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise self.bad_value(key, "a whole number above zero")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.bad_value(key, "a number above zero")
        return float(value)

    def layers(self, key: str, default: int | None = None) -> int:
        count = self.count(key, default)
        if count > len(self.tensors):
            raise Error(f"it has {count} layers, but only {len(self.tensors)} tensors")
        return self.limited(key, count, MOST_LAYERS)

    def limited(self, key: str, count: int, most: int) -> int:
        if count > most:
            raise self.bad_value(key, f"at most {most:,}")
        return count

    def rows(self, name: str) -> int:
        """The number of rows of a matrix, or of each one in a stack."""
        if name not in self.tensors:
            raise Error(f"it lacks the tensor {name!r}")
        return int((1, 1, *self.tensors.info(name).shape)[-2])

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tensors.metadata, self.rows(EMBEDDING))

    def free_vocabulary(self) -> None:
        """Takes it out of the metadata too. As Python objects it fills tens of megabytes."""
        vars(self).pop("vocabulary", None)
        for key in [it for it in self.tensors.metadata if it.startswith(PREFIX)]:
            del self.tensors.metadata[key]

    def bad_value(self, key: str, needed: str) -> Error:
        name, value = f"{self.architecture}.{key}", self.get(key)
        if value is None:
            return Error(f"it lacks the key {name!r}")
        return Error(f"its key {name!r} must be {needed}, not {value!r:.60}")
