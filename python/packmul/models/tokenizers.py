"""Loads the tokenizer of a checkpoint or of a GGUF file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from packmul import Error
from packmul.checkpoints.folder import find_all
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published.settings import CONFIG
from packmul.models import hub
from packmul.models.language.hparams import Hyperparameters
from packmul.models.loading.into import naming_file

#: These are fetched first, since transformers does without a file that the Hub fails to give.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.(model|spm)$")


def load_tokenizer(name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The transformers tokenizer, with its chat template, of whatever `from_pretrained` loads.

    Args:
        name_or_path: as in `from_pretrained`.
        **kwargs: `gguf_file`, Hub options such as `revision`, and settings of the tokenizer such
            as `padding_side`.
    """
    if hub.is_gguf(name_or_path, kwargs):
        with hub.open_gguf(name_or_path, kwargs) as tensors, naming_file(tensors):
            from packmul.models.language.tokenizer import build_tokenizer  # it needs `tokenizers`

            return build_tokenizer(Hyperparameters(tensors), **kwargs)
    source = hub.checked_source(name_or_path)
    hub.import_transformers()  # before a download that would be of no use without it
    for path in find_all(hub.folder_of(source, kwargs), (CONFIG, *TOKENIZER_FILES)):
        if path.name == CONFIG:
            hub.check_counts(read_json(path), str(path))
    folder = Path(source, kwargs.get("subfolder") or "")
    if folder.is_dir() and not any(map(_TOKENIZER_FILE.search, os.listdir(folder))):
        raise Error(f"{source!r} has no tokenizer files; tokenizer.save_pretrained writes them")
    with hub.loading("the tokenizer of", source):
        tokenizer = load_saved(source, **kwargs)
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Error(f"{source!r} has no tokenizer files")
    return tokenizer


def load_saved(place: str, **options: Any) -> Any:
    """As AutoTokenizer, which for models such as Qwen2 would rebuild ours in their own way."""
    transformers = hub.import_transformers()
    saved = transformers.models.auto.tokenization_auto.get_tokenizer_config(place, **options)
    plain = transformers.PreTrainedTokenizerFast
    is_plain = saved.get("tokenizer_class") == plain.__name__
    loader = plain if is_plain else transformers.AutoTokenizer
    return loader.from_pretrained(place, **{"trust_remote_code": False} | options)
