"""A model in memory as the input. It is saved first, so it converts exactly as its folder would."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from packmul import Error
from packmul.checkpoints import save
from packmul.models import hub, load_tokenizer
from packmul.models.architectures import ARCHITECTURES


@contextmanager
def saved(model: nn.Module, tokenizer: Any, beside: Path) -> Iterator[Path]:
    """Not among the system's temporary files, which may lie in memory."""
    if tokenizer is None and hub.is_transformers_model(model) and _origin(model):
        tokenizer = _own_tokenizer(model)
    with tempfile.TemporaryDirectory(prefix="packmul-unfinished-", dir=beside.parent) as scratch:
        # The file's general.name is its folder's.
        folder = Path(scratch, os.path.basename(_origin(model).rstrip("/")) or type(model).__name__)
        if (save_pretrained := getattr(model, "save_pretrained", None)) is not None:
            save_pretrained(folder)
        else:
            folder.mkdir()
            save(model.state_dict(), folder / "model.safetensors")
        if tokenizer not in (None, False):
            tokenizer.save_pretrained(folder)
        yield folder


def _own_tokenizer(model: Any) -> Any:
    """Only llama.cpp's layout has a place for one."""
    if all(model.config.model_type not in it.written_from for it in ARCHITECTURES.values()):
        return None
    try:
        return load_tokenizer(_origin(model))
    except Error as error:
        raise Error(f"{error}. Give tokenizer=, or tokenizer=False for a file without.") from error


def _origin(model: nn.Module) -> str:
    return str(getattr(model, "name_or_path", ""))
