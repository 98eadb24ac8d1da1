"""Sets a packed model beside the float one, which gets its best dtype for each figure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import packmul
from packmul._base.text import size_text, table_lines
from packmul.cli.run import measure
from packmul.models.slots import stored_bytes

_TOKENS_TO_TIME = 128


@dataclass(frozen=True)
class Figure:
    packed: float
    unpacked: float
    unpacked_dtype: str

    def cells(self, text: Callable[[Any], str], decimals: int = 2) -> tuple[str, str, str]:
        ratio = f"{self.packed / self.unpacked:.{decimals}f}"
        return text(self.packed), f"{text(self.unpacked)} ({self.unpacked_dtype})", ratio


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table."""

    bytes: Figure
    generation_tokens_per_second: Figure
    prompt_tokens_per_second: Figure
    perplexity: Figure
    scored_tokens: int
    unpacked_dtypes: list[str]
    device: str = "cpu"

    def __repr__(self) -> str:
        rows = [
            ("", "packed", "float", "packed / float"),
            ("size", *self.bytes.cells(size_text)),
            ("generation, tokens/s", *self.generation_tokens_per_second.cells("{:.1f}".format)),
            ("prompt, tokens/s", *self.prompt_tokens_per_second.cells("{:.1f}".format)),
            ("perplexity", *self.perplexity.cells("{:.2f}".format, decimals=3)),
        ]
        notes = [
            f"Back end {packmul.backend(self.device)}, threads: {torch.get_num_threads()}. "
            f"The float model shows its best of: {', '.join(self.unpacked_dtypes)}.",
            f"Perplexity is over {self.scored_tokens} tokens of Python's manual; lower is better.",
        ]
        return "\n".join([*table_lines(rows, "<<<<"), "", *notes])


def comparison(
    packed: Any, floats: Mapping[str, Any], tokenizer: Any, scored_tokens: int
) -> Comparison:
    """Measures both. `floats` holds the float model under each dtype's name."""
    tokens = measure.english_tokens(tokenizer, _TOKENS_TO_TIME)
    scored, start_token = measure.text_to_score(tokenizer, scored_tokens)
    size = Figure(_size(packed), *min((_size(model), dtype) for dtype, model in floats.items()))
    generation, prompt = _speeds(packed, floats, tokens)
    perplexity = _perplexity(packed, floats, scored, start_token)
    figures = size, generation, prompt, perplexity
    return Comparison(*figures, len(scored) - 1, list(floats), str(packed.device))


def _speeds(packed: Any, floats: Mapping[str, Any], tokens: torch.Tensor) -> list[Figure]:
    measure.warm_up(packed, tokens)
    rough = {dtype: measure.warm_up(model, tokens) for dtype, model in floats.items()}
    # Where the processor lacks bfloat16, timing it in full can take a minute and cannot matter.
    contenders = {
        dtype: model
        for dtype, model in floats.items()
        if not any(map(rough[dtype].is_far_behind, rough.values()))
    }
    speeds = measure.speeds({"packed": packed, **contenders}, tokens)
    return [
        Figure(
            getattr(speeds["packed"], phase),
            *max((getattr(speeds[dtype], phase), dtype) for dtype in contenders),
        )
        for phase in ("generation", "prompt")
    ]


def _perplexity(
    packed: Any, floats: Mapping[str, Any], tokens: torch.Tensor, start_token: int | None
) -> Figure:
    dtype = max(floats, key=lambda name: floats[name].dtype.itemsize)
    value = measure.perplexity(packed, tokens, start_token)
    reference = measure.perplexity(floats[dtype], tokens, start_token)
    return Figure(value, reference, dtype)


def _size(model: Any) -> int:
    return sum(map(stored_bytes, model.parameters()))
