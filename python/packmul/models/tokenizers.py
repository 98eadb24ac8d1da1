"""Loads the tokenizer of a checkpoint or of a GGUF file."""

from __future__ import annotations

import os
from typing import Any

from packmul import Error
from packmul.models import hub
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.tokenizer import build_tokenizer, load_saved
from packmul.models.loading.into import naming_file


def load_tokenizer(name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The transformers tokenizer, with its chat template, of whatever `from_pretrained` loads.

    Args:
        name_or_path: as in `from_pretrained`.
        **kwargs: `gguf_file`, Hub options such as `revision`, and settings of the tokenizer such
            as `padding_side`.
    """
    if hub.is_gguf(name_or_path, kwargs):
        with hub.open_gguf(name_or_path, kwargs) as tensors, naming_file(tensors):
            return build_tokenizer(Hyperparameters(tensors), **kwargs)
    source = hub.checked_source(name_or_path)
    hub.prepare_tokenizer(source, kwargs)
    with hub.loading("the tokenizer of", source):
        tokenizer = load_saved(source, **kwargs)
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Error(f"{source!r} has no tokenizer files")
    return tokenizer
