"""Measures a causal language model's speed and perplexity."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch

_PERPLEXITY_WINDOW = 512
_TIMED_PROMPT_TOKENS = 128
_TIMED_NEW_TOKENS = 16
_TIMED_ROUNDS = 3
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Speed:
    """Tokens a second."""

    prompt: float
    generation: float

    def is_far_behind(self, other: Speed) -> bool:
        return 3 * self.prompt < other.prompt and 3 * self.generation < other.generation


def english_text() -> str:
    """The prose of Python's language reference, without its headings, code and tables."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isupper() and p.endswith("."))
    # Topics repeat one another, and a model predicts a repeat too well.
    return "\n\n".join(dict.fromkeys(prose))


def english_tokens(tokenizer: Any, count: int) -> torch.Tensor:
    """The first `count` tokens of the text, or all that it has."""
    tokens = tokenizer(english_text(), verbose=False)["input_ids"]
    return torch.tensor(tokens[:count])


def text_to_score(tokenizer: Any, count: int) -> tuple[torch.Tensor, int | None]:
    """The arguments of `perplexity`, for so many tokens."""
    tokens = english_tokens(tokenizer, count + 1)
    return tokens, tokenizer.bos_token_id if int(tokens[0]) == tokenizer.bos_token_id else None


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


@torch.inference_mode()
def perplexity(model: Any, tokens: torch.Tensor, start_token: int | None = None) -> float:
    """Scores every token but the first, in windows that each start with no context.

    `start_token` replaces each window's first token, for models that expect to begin with it.
    """
    window = min(_PERPLEXITY_WINDOW, context_length(model.config) or _PERPLEXITY_WINDOW)
    loss, tokens = torch.zeros((), dtype=torch.float64), tokens.to(model.device)
    for inputs, targets in zip(tokens[:-1].split(window), tokens[1:].split(window), strict=True):
        inputs = inputs.clone()
        if start_token is not None:
            inputs[0] = start_token
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").cpu()
    return float((loss / (len(tokens) - 1)).exp())


def warm_up(model: Any, tokens: torch.Tensor) -> Speed:
    """A short first run, and its rough speed."""
    return _time_generation(model, tokens[:_WARM_UP_TOKENS])


def speeds(models: Mapping[str, Any], tokens: torch.Tensor) -> dict[str, Speed]:
    """Median speeds of warmed-up models. They take turns, so that noise hits them alike."""
    rounds = [
        {name: _time_generation(model, tokens) for name, model in models.items()}
        for _ in range(_TIMED_ROUNDS)
    ]
    return {
        name: Speed(
            prompt=statistics.median(timed[name].prompt for timed in rounds),
            generation=statistics.median(timed[name].generation for timed in rounds),
        )
        for name in models
    }


class Stopwatch:
    """A streamer: `generate` hands it the prompt, then each new token. It may feed another."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()


@torch.inference_mode()
def _time_generation(model: Any, tokens: torch.Tensor) -> Speed:
    room = context_length(model.config) or _TIMED_PROMPT_TOKENS + _TIMED_NEW_TOKENS
    new_tokens = min(_TIMED_NEW_TOKENS, room // 2)
    prompt = tokens[None, : min(_TIMED_PROMPT_TOKENS, room - new_tokens)].to(model.device)
    stopwatch = Stopwatch()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=1,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        streamer=stopwatch,
    )
    start, first_token, *later = stopwatch.times
    return Speed(prompt.shape[1] / (first_token - start), len(later) / (later[-1] - first_token))
