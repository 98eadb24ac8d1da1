"""Keeps `convert` from writing over any file that it reads."""

from __future__ import annotations

import os
import re
from itertools import combinations
from pathlib import Path

from packmul import Error
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.source import PathLike

# Weights, and what describes a model or its tokenizer.
_MODEL_FILE = re.compile(
    r"\.(safetensors|bin|json|jinja|model|spm|tiktoken|txt|py)$", re.IGNORECASE
)


def check_distinct(*paths: PathLike | None) -> None:
    for first, second in combinations((path for path in paths if path is not None), 2):
        if _is_same(first, second):
            raise Error(f"{first} is named for two purposes, and one would overwrite the other")


def check_spared(source: Path, checkpoint: Checkpoint | None, *targets: PathLike | None) -> None:
    """A GGUF in one file may be converted over itself, since the output replaces it whole."""
    files = _model_files(source)
    if checkpoint is not None and len(checkpoint.parts) > 1:
        files += [part.path for part in checkpoint.parts]
    for target in (target for target in targets if target is not None):
        for file in (file for file in files if _is_same(file, target)):
            raise Error(f"writing {target} would overwrite {file}, which is part of the input")


def _model_files(source: Path) -> list[Path]:
    """Those of its folder, and of the subfolders that hold templates or pooling settings."""
    if source.is_file():
        near = list(source.parent.glob("*.json"))
    else:
        near = [*source.glob("*"), *source.glob("*/*")]
    return [path for path in near if _MODEL_FILE.search(path.name)]


def _is_same(first: PathLike, second: PathLike) -> bool:
    """Through symbolic and hard links, and where names differ only in case."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
