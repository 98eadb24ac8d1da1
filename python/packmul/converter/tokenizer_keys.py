"""Writes a Hugging Face tokenizer as the `tokenizer.*` keys of a GGUF."""

from __future__ import annotations

import base64
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packmul import Error
from packmul.checkpoints.json_files import read_json
from packmul.converter.generation_keys import describe_generation
from packmul.converter.source import Source
from packmul.models.hub import load_config, loading
from packmul.models.language.splitting import DIGIT, GPT2, NUMBER, RULES
from packmul.models.language.vocabulary import PREFIX, SPACE, TokenType
from packmul.models.tokenizers import load_saved

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def describe_vocabulary(source: Source, folder: Path, pre_tokenizer: str | None) -> None:
    """Adds the keys for the folder's tokenizer and for generating with it."""
    config = load_config(str(folder))
    _describe_tokenizer(source, folder, config, pre_tokenizer)
    describe_generation(source, folder, config)


def _describe_tokenizer(
    source: Source, folder: Path, config: Any, pre_tokenizer: str | None
) -> None:
    """Or notes why there is none."""
    source.metadata["tokenizer.ggml.model"] = "none"
    if not any((folder / name).is_file() for name in _FILES):
        source.notes.append("The model has no tokenizer, so llama.cpp will take only token ids.")
        return
    with loading("the tokenizer of", str(folder)):
        tokenizer = load_saved(str(folder))
        # transformers may swap the file's pre-tokenizer for that of the tokenizer's class.
        file = folder / "tokenizer.json"
        saved = read_json(file) if file.is_file() else _contents(tokenizer)
    scheme = _scheme(saved)
    if scheme is None:
        source.notes.append("llama.cpp has no such tokenizer, so it will take only token ids.")
        return

    size = source.count("vocab_size")
    tokens, kinds = _tokens(tokenizer, saved, scheme, size)
    keys: dict[str, Any] = {"model": scheme, "pre": "default"}
    if scheme == "gpt2":
        keys["pre"] = pre_tokenizer or _rule_name(saved)
        keys["merges"] = [" ".join(pair) for pair in _merges(saved)]
        if keys["pre"] is None:
            raise Error(
                f"{folder}: the tokenizer splits text by a rule that packmul cannot name for "
                "llama.cpp; give llama.cpp's name for it (--pre-tokenizer), or convert for "
                "PyTorch alone (--keep-names)"
            )
    else:
        keys |= _sentencepiece_keys(tokenizer, saved)
        scores = dict(saved["model"]["vocab"]) if scheme == "t5" else _merge_scores(folder, saved)
        lowest = min(scores.values(), default=0) - 1
        keys["scores"] = np.array([scores.get(token, lowest) for token in tokens], np.float32)
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    keys |= _special_tokens(tokenizer, config, folder, size)
    if any(step["type"] == "NFC" for step in _steps(saved.get("normalizer"))):
        keys["normalizer.nfc"] = True
    source.metadata.update({PREFIX + key: value for key, value in keys.items()})
    source.metadata.update(_chat_templates(tokenizer.chat_template))


def _contents(tokenizer: Any) -> dict[str, Any]:
    contents: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
    return contents


def _scheme(saved: dict[str, Any]) -> str | None:
    """llama.cpp names each algorithm after a model that has it."""
    model = saved["model"]
    if isinstance(model["vocab"], list):
        return "t5"
    if "merges" not in model:
        return None
    if any(step["type"] == "ByteLevel" for step in _steps(saved.get("pre_tokenizer"))):
        return "gpt2"
    return "llama" if model.get("byte_fallback") else None


def _rule_name(tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way in which a byte-level tokenizer splits text, if it has one."""
    if any(step["type"] != "NFC" for step in _steps(tokenizer.get("normalizer"))):
        return None
    splits = (_patterns(step) for step in _steps(tokenizer.get("pre_tokenizer")))
    patterns = tuple(pattern for split in splits for pattern in split)
    wanted = patterns, bool(tokenizer["model"].get("ignore_merges")), True
    rules = (
        (name, (it.patterns, it.ignores_merges, it.is_byte_level)) for name, it in RULES.items()
    )
    return next((name for name, rule in rules if rule == wanted), None)


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normalizer or pre-tokenizer, with its sequences unrolled."""
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
    for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
        yield from _steps(step)


def _patterns(step: dict[str, Any]) -> tuple[str | None, ...]:
    """None stands for a step that no rule has."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return (GPT2,) if step.get("use_regex", True) else ()
    if step["type"] == "Digits":
        return (DIGIT if step["individual_digits"] else NUMBER,)
    # The patterns that keep only their matches match everything.
    keeps_matches = (step.get("behavior"), step.get("invert"))
    if step["type"] == "Split" and keeps_matches in (("Isolated", False), ("Removed", True)):
        return (step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"),)
    return (None,)


def _merges(saved: dict[str, Any]) -> list[list[str]]:
    merges = saved["model"].get("merges", ())
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _tokens(
    tokenizer: Any, saved: dict[str, Any], scheme: str, size: int
) -> tuple[list[str], list[TokenType]]:
    """One token for each row of the embedding, which is often padded, and now and then short."""
    vocabulary = saved["model"]["vocab"]
    if scheme == "t5":
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = tokenizer.added_tokens_decoder
    texts = {index: text for text, index in vocabulary.items()}
    if max(texts, default=0) >= size:
        raise Error(
            f"{tokenizer.name_or_path}: the tokenizer has {max(texts) + 1} tokens, "
            f"but the model's embedding has {size} rows"
        )
    texts |= {index: token.content for index, token in added.items()}

    tokens, kinds, seen = [], [], set()
    for index in range(size):
        text = texts.get(index, f"[PAD{index}]")
        # llama.cpp aborts on a token that occurs twice.
        if text == f"[PAD{index}]" or text in seen:
            text, kind = f"[PAD{index}]", TokenType.UNUSED
        elif scheme != "gpt2" and index == tokenizer.unk_token_id:
            kind = TokenType.UNKNOWN
        elif scheme != "gpt2" and _BYTE.fullmatch(text):
            kind = TokenType.BYTE
        elif index in added and added[index].special:
            kind = TokenType.CONTROL
        # llama.cpp prints user-defined tokens as they are, so Gemma's runs of spaces cannot be.
        elif index in added and (scheme == "gpt2" or text.strip(SPACE)):
            kind = TokenType.USER_DEFINED
        else:
            kind = TokenType.NORMAL
        seen.add(text)
        tokens.append(text)
        kinds.append(kind)
    return tokens, kinds


def _sentencepiece_keys(tokenizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {"add_space_prefix": tokenizer.tokenize("a")[0].startswith(SPACE)}
    if isinstance(saved["model"]["vocab"], list):
        keys["remove_extra_whitespaces"] = tokenizer.tokenize("a  a") == tokenizer.tokenize("a a")
    for step in _steps(saved.get("normalizer")):
        if table := step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
    return keys


def _merge_scores(folder: Path, saved: dict[str, Any]) -> dict[str, float]:
    """llama.cpp joins first the pair whose union has the highest score."""
    # The model was trained with these. transformers' merges put runs of spaces in another order.
    original = folder / "tokenizer.model"
    if original.is_file() and importlib.util.find_spec("sentencepiece"):
        import sentencepiece

        with loading("the tokenizer", str(original)):
            pieces = sentencepiece.SentencePieceProcessor(model_proto=original.read_bytes())
        return {pieces.id_to_piece(index): pieces.get_score(index) for index in range(len(pieces))}
    ranked = dict.fromkeys("".join(pair) for pair in _merges(saved))
    return {piece: -rank for rank, piece in enumerate(ranked)}


def _special_tokens(tokenizer: Any, config: Any, folder: Path, size: int) -> dict[str, Any]:
    ids = {}
    for role, key in _SPECIAL_KEYS.items():
        candidates = (getattr(owner, f"{role}_token_id", None) for owner in (tokenizer, config))
        usable = [index for index in candidates if isinstance(index, int) and 0 <= index < size]
        if usable:
            ids[f"{key}_token_id"] = usable[0]
    # Some tokenizers add them unasked, and some releases of transformers ignore the request.
    path = folder / "tokenizer_config.json"
    asked = read_json(path) if path.is_file() else {}
    bare, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    for role, end in (("bos", 0), ("eos", -1)):
        index, key = ids.get(f"{role}_token_id"), f"add_{role}_token"
        is_added = full[end] != bare[end] and full[end] == index
        ids[key] = is_added or (asked.get(key) is True and index is not None)
    return ids


def _chat_templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    if not isinstance(templates, dict):
        return {"tokenizer.chat_template": templates} if templates else {}
    others = {re.sub(r"\W", "_", name): text for name, text in templates.items()}
    keys = _chat_templates(others.pop("default", None))
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    return keys | ({"tokenizer.chat_templates": list(others)} if others else {})
