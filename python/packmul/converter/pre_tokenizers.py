"""Names the rule by which llama.cpp splits text as a byte-level tokenizer does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(numbers: str) -> str:
    return "|".join(
        (_CONTRACTIONS, _LEAD + r"\p{L}+", numbers, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
    )


def _cased_words(suffix: str, numbers: str) -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}")
    return "|".join((*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


# `tokenizer.ggml.pre`: the patterns that split the text in turn, and whether a piece that is in the
# vocabulary skips the merges.
RULES: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_DIGIT, _GPT2), False),
    "llama-bpe": ((_words(_THREE_DIGITS),), True),
    "dbrx": ((_words(_THREE_DIGITS),), False),
    "qwen2": ((_words(_DIGIT),), False),
    "tekken": ((_cased_words("", _DIGIT),), True),
    "gpt-4o": ((_cased_words(f"{_CONTRACTIONS}?", _THREE_DIGITS),), False),
    "deepseek-coder": (
        (
            "[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        ),
        False,
    ),
}


def rule_name(tokenizer: dict[str, Any]) -> str | None:
    """The rule that matches the contents of a tokenizer.json, if there is one."""
    if any(step["type"] != "NFC" for step in steps(tokenizer.get("normalizer"))):
        return None
    splits = (_patterns(step) for step in steps(tokenizer.get("pre_tokenizer")))
    patterns = tuple(pattern for split in splits for pattern in split)
    wanted = patterns, bool(tokenizer["model"].get("ignore_merges"))
    return next((name for name, rule in RULES.items() if rule == wanted), None)


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normalizer or pre-tokenizer, with its sequences unrolled."""
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
    for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
        yield from steps(step)


def _patterns(step: dict[str, Any]) -> tuple[str | None, ...]:
    """None stands for a step that no rule has."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return (_GPT2,) if step.get("use_regex", True) else ()
    if step["type"] == "Digits" and step["individual_digits"]:
        return (_DIGIT,)
    # The patterns that keep only their matches match everything.
    keeps_matches = (step.get("behavior"), step.get("invert"))
    if step["type"] == "Split" and keeps_matches in (("Isolated", False), ("Removed", True)):
        return (step["pattern"].get("Regex"),)
    return (None,)
