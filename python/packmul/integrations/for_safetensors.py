"""Writes the shards of a staged save, so that they get an id and a kill leaves none behind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from packmul.checkpoints.safetensors import flat
from packmul.checkpoints.staging import stage_of


def save_file(
    original: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None, **options: Any
) -> None:
    if (stage := stage_of(filename)) is None:
        return original(tensors, filename, metadata, **options)
    plain = flat.flatten(tensors) if flat.has_packed(tensors) else tensors
    return stage.write(plain, Path(filename), metadata or {})
