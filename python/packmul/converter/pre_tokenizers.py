"""Names the rule by which llama.cpp splits text as a byte-level tokenizer does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from packmul.models.language.splitting import DIGIT, GPT2, NUMBER, RULES


def rule_name(tokenizer: dict[str, Any]) -> str | None:
    """The rule that matches the contents of a tokenizer.json, if there is one."""
    if any(step["type"] != "NFC" for step in steps(tokenizer.get("normalizer"))):
        return None
    splits = (_patterns(step) for step in steps(tokenizer.get("pre_tokenizer")))
    patterns = tuple(pattern for split in splits for pattern in split)
    wanted = patterns, bool(tokenizer["model"].get("ignore_merges")), True
    rules = (
        (name, (it.patterns, it.ignores_merges, it.is_byte_level)) for name, it in RULES.items()
    )
    return next((name for name, rule in rules if rule == wanted), None)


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
        return (GPT2,) if step.get("use_regex", True) else ()
    if step["type"] == "Digits":
        return (DIGIT if step["individual_digits"] else NUMBER,)
    # The patterns that keep only their matches match everything.
    keeps_matches = (step.get("behavior"), step.get("invert"))
    if step["type"] == "Split" and keeps_matches in (("Isolated", False), ("Removed", True)):
        return (step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"),)
    return (None,)
