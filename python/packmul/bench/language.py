"""A causal language model's speed and perplexity, alone and beside the float model's."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pydoc_data.topics import topics
from typing import Any

import torch

import packmul
from packmul._base.text import size_text, table_lines
from packmul.models.slots import stored_bytes

_PERPLEXITY_WINDOW = 512
_TIMED_PROMPT_TOKENS = 128
_TIMED_NEW_TOKENS = 16
_TIMED_ROUNDS = 3
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Speed:
    """Tokens a second. Generation counts after the first token, which waits for the prompt."""

    prompt: float
    generation: float

    def is_far_behind(self, other: Speed) -> bool:
        return 3 * self.prompt < other.prompt and 3 * self.generation < other.generation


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


def comparison(
    packed: Any, floats: Mapping[str, Any], tokenizer: Any, scored_tokens: int
) -> Comparison:
    """`floats` holds the float model under each dtype's name. Its best counts for each figure."""

    def size(model: Any) -> int:
        return sum(map(stored_bytes, model.parameters()))

    sizes = Figure(size(packed), *min((size(model), dtype) for dtype, model in floats.items()))
    generation, prompt = _speeds(packed, floats, english_tokens(tokenizer, _TIMED_PROMPT_TOKENS))
    text = text_to_score(tokenizer, scored_tokens)
    widest = max(floats, key=lambda name: floats[name].dtype.itemsize)
    scores = Figure(perplexity(packed, *text), perplexity(floats[widest], *text), widest)
    figures = sizes, generation, prompt, scores
    return Comparison(*figures, len(text[0]) - 1, list(floats), str(packed.device))


class _Clock:
    """A streamer that notes the time of each call, and passes it on to another of ours."""

    def __init__(self, streamer: Any) -> None:
        self.times, self._streamer = list[float](), streamer

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._streamer:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer:
            self._streamer.end()


def timed_generate(
    model: Any, prompt: torch.Tensor, streamer: Any = None, **options: Any
) -> tuple[Any, list[float]]:
    """Decodes greedily. Returns the output, and the times of the start and of each new token."""
    clock, prompt = _Clock(streamer), prompt.to(model.device)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=1,
        streamer=clock,
        **options,
    )
    return output, clock.times


@torch.inference_mode()
def generate(
    model: Any, prompt: torch.Tensor, streamer: Any = None, **lengths: int
) -> tuple[int, Speed]:
    """Decodes greedily. Returns the number of new tokens, and the speed."""
    _, (start, first, *later) = timed_generate(model, prompt, streamer, **lengths)
    generation = len(later) / (later[-1] - first) if later else 0
    return 1 + len(later), Speed(prompt.shape[1] / (first - start), generation)


def _speeds(packed: Any, floats: Mapping[str, Any], tokens: torch.Tensor) -> Iterator[Figure]:
    """Of generation, then of the prompt. The models take turns, so that noise hits them alike."""
    _time_generation(packed, tokens[:_WARM_UP_TOKENS])
    rough = {name: _time_generation(it, tokens[:_WARM_UP_TOKENS]) for name, it in floats.items()}
    # Where the processor lacks bfloat16, timing it in full can take a minute and cannot matter.
    dtypes = [it for it in floats if not any(map(rough[it].is_far_behind, rough.values()))]
    models = [packed, *(floats[it] for it in dtypes)]
    rounds = [[_time_generation(it, tokens) for it in models] for _ in range(_TIMED_ROUNDS)]
    for phase in attrgetter("generation"), attrgetter("prompt"):
        ours, *theirs = (statistics.median(map(phase, it)) for it in zip(*rounds, strict=True))
        yield Figure(ours, *max(zip(theirs, dtypes, strict=True)))


def _time_generation(model: Any, tokens: torch.Tensor) -> Speed:
    room = context_length(model.config) or _TIMED_PROMPT_TOKENS + _TIMED_NEW_TOKENS
    new_tokens = min(_TIMED_NEW_TOKENS, room // 2)
    prompt = tokens[None, : room - new_tokens]
    return generate(model, prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens)[1]
