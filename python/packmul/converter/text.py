"""Turns a text file into batches for a language model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from packmul import Error

_WINDOW = 512
# More than any tokenizer averages, so that a large corpus need not be read whole.
_CHARACTERS_PER_TOKEN = 32


def read_text(path: Path, tokens: int) -> str:
    """Enough for so many tokens, from UTF-8, UTF-16 or UTF-32, with any line ends."""
    if not path.is_file():
        raise Error(f"{path}: there is no such calibration text file")
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(tokens * _CHARACTERS_PER_TOKEN).strip()
    except UnicodeError as error:
        raise Error(f"{path}: calibration text must be UTF-8 or UTF-16: {error}") from None
    if not text:
        raise Error(f"{path}: the calibration text is empty")
    return text


def text_batches(text: str, tokens: int, model: Any, tokenizer: Any) -> list[dict[str, Any]]:
    """The first `tokens` of it, in windows that each start as a prompt would."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    start = [tokenizer.bos_token_id] if starts_with_bos else []
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    step = min(_WINDOW, context) - len(start)
    batches = []
    for first in range(0, len(ids), step):
        window = torch.tensor([start + ids[first : first + step]])
        batch: dict[str, Any] = {"input_ids": window}
        if model.can_generate():
            batch["use_cache"] = False
            if model.config.is_encoder_decoder:
                batch["decoder_input_ids"] = window
        batches.append(batch)
    return batches
