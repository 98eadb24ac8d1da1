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
from packmul._base.internals import without_compilation
from packmul.checkpoints import save
from packmul.checkpoints.published.settings import CONFIG
from packmul.converter.overwriting import check_spared
from packmul.models import hub, load_tokenizer
from packmul.models.architectures import ARCHITECTURES

_WEIGHTS = (".safetensors", ".bin")


@contextmanager
def saved(model: nn.Module, tokenizer: Any, output: Path) -> Iterator[Path]:
    """Beside the output, since the system's temporary files may lie in memory."""
    model = without_compilation(model)
    origin = str(getattr(model, "name_or_path", ""))
    if os.path.isdir(origin):
        check_spared(Path(origin), None, output)
    if tokenizer is None and origin and _has_place_for_tokenizer(model):
        tokenizer = _own_tokenizer(model, origin)
    if (
        tokenizer is not None
        and tokenizer is not False
        and not hasattr(tokenizer, "save_pretrained")
    ):
        raise Error(f"tokenizer= takes a transformers tokenizer or False, not {tokenizer!r:.60}")
    with tempfile.TemporaryDirectory(prefix="packmul-unfinished-", dir=output.parent) as scratch:
        # The file's general.name is its folder's.
        folder = Path(
            scratch, (origin and Path(os.path.abspath(origin)).name) or type(model).__name__
        )
        folder.mkdir()
        if (save_pretrained := getattr(model, "save_pretrained", None)) is not None:
            save_pretrained(folder)
        else:
            save(model.state_dict(), folder / "model.safetensors")
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        yield folder


def _has_place_for_tokenizer(model: Any) -> bool:
    """Only llama.cpp's layout has."""
    kind = model.config.model_type if hub.is_transformers_model(model) else None
    return any(kind in it.written_from for it in ARCHITECTURES.values())


def _own_tokenizer(model: Any, origin: str) -> Any:
    """A model remembers its revision, but not the subfolder that it came from."""
    commit = None if os.path.exists(origin) else getattr(model.config, "_commit_hash", None)
    try:
        if not hub.is_gguf(origin, {"revision": commit}):
            config = hub.folder_of(origin, {"revision": commit}).find(CONFIG)
            if config is None or any(map(_has_weights, config.parent.glob(f"*/**/{CONFIG}"))):
                raise Error(f"the model may come from any of the folders in {origin!r}")
        return load_tokenizer(origin, revision=commit)
    except Error as error:
        way_out = "Give tokenizer=, or tokenizer=False for a file without."
        raise Error(f"{str(error).rstrip('.')}. {way_out}") from error


def _has_weights(config: Path) -> bool:
    return any(it.suffix in _WEIGHTS for it in config.parent.iterdir())
