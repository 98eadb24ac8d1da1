"""Sets a packed model beside the float one, which gets its best dtype for each figure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import packmul
from packmul.cli.run import measure
from packmul.models.report import size_text
from packmul.models.slots import stored_bytes

_FEWEST_TOKENS_TO_TIME = 128

Row = tuple[str, str, str, str]


def comparison(packed: Any, floats: Mapping[str, Any], tokenizer: Any, scored_tokens: int) -> str:
    """The table of figures. `floats` holds the float model under each dtype's name."""
    tokens = measure.english_tokens(tokenizer, max(scored_tokens + 1, _FEWEST_TOKENS_TO_TIME))
    scored = tokens[: scored_tokens + 1]
    start_token = tokenizer.bos_token_id if int(tokens[0]) == tokenizer.bos_token_id else None
    rows = [
        ("", "packed", "float", "packed / float"),
        _size_row(packed, floats),
        *_speed_rows(packed, floats, tokens),
        _perplexity_row(packed, floats, scored, start_token),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [
            *lines,
            "",
            f"Back end {packmul.backend()}, threads: {torch.get_num_threads()}. "
            f"The float model shows its best of: {', '.join(floats)}.",
            f"Perplexity is over {len(scored) - 1} tokens of Python's manual; lower is better.",
        ]
    )


def _size_row(packed: Any, floats: Mapping[str, Any]) -> Row:
    size = _size(packed)
    float_size, dtype = min((_size(model), dtype) for dtype, model in floats.items())
    return "size", size_text(size), f"{size_text(float_size)} ({dtype})", f"{size / float_size:.2f}"


def _speed_rows(packed: Any, floats: Mapping[str, Any], tokens: torch.Tensor) -> list[Row]:
    measure.warm_up(packed, tokens)
    rough = {dtype: measure.warm_up(model, tokens) for dtype, model in floats.items()}
    # Where the processor lacks bfloat16, timing it in full can take a minute and cannot matter.
    contenders = {
        dtype: model
        for dtype, model in floats.items()
        if not any(map(rough[dtype].is_far_behind, rough.values()))
    }
    speeds = measure.speeds({"packed": packed, **contenders}, tokens)
    rows = []
    for phase in ("generation", "prompt"):
        speed = getattr(speeds["packed"], phase)
        best, dtype = max((getattr(speeds[dtype], phase), dtype) for dtype in contenders)
        label = f"{phase}, tokens/s"
        rows.append((label, f"{speed:.1f}", f"{best:.1f} ({dtype})", f"{speed / best:.2f}"))
    return rows


def _perplexity_row(
    packed: Any, floats: Mapping[str, Any], tokens: torch.Tensor, start_token: int | None
) -> Row:
    dtype = max(floats, key=lambda name: floats[name].dtype.itemsize)
    value = measure.perplexity(packed, tokens, start_token)
    reference = measure.perplexity(floats[dtype], tokens, start_token)
    return "perplexity", f"{value:.2f}", f"{reference:.2f} ({dtype})", f"{value / reference:.3f}"


def _size(model: Any) -> int:
    return sum(map(stored_bytes, model.parameters()))
