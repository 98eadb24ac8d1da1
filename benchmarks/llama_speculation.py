"""llama.cpp's speculation, for speculation.py, with the drafts that suit each text best.

llama-cpp-python has prompt lookup but no draft model, and its loop costs time of its own. So this
drives `llama_decode`, whose calls alone count. The lookup is llama-cpp-python's, which may also be
held back until enough tokens match. The draft model stops as in llama.cpp's server. A guess is
accepted if it is the token that packmul picked, so both engines write the same text.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from packmul.bench.engines import LlamaCpp, Rehearsal, Setting, check_agreement

_LENGTHS = *range(1, 16), 23, 31, 47, 63
# The fewest and the most tokens that a lookup matches.
_NGRAMS = tuple(itertools.combinations_with_replacement((1, 2, 3, 4, 6), 2))
_LEAST_CONFIDENCES = 0, 0.3, 0.5, 0.75, 0.9
# llama.cpp takes a guess's probability among so many tokens.
_CANDIDATES = 10

Drafter = Callable[[list[int]], list[int]]
"""Guesses how a text goes on."""


class Way(NamedTuple):
    description: str
    time: Callable[[], list[float]]


class Model(NamedTuple):
    engine: LlamaCpp
    setting: Setting

    @contextlib.contextmanager
    def after_prompt(self, rehearsal: Rehearsal) -> Iterator["Reader"]:
        case, prompt = rehearsal.case, rehearsal.tokens[:, : rehearsal.case.prompt]
        room = dataclasses.replace(case, steps=case.steps + max(_LENGTHS) + 1)
        with self.engine.context(room, self.setting) as context:
            self.engine.start_after(context, prompt, self.setting)
            yield Reader(self.engine, context, prompt[0].tolist())


@dataclasses.dataclass
class Reader:
    engine: LlamaCpp
    context: Any
    cached: list[int]
    seconds: float = 0

    def read(self, text: list[int], rows: int = 1) -> torch.Tensor:
        """The logits after each of the last tokens. It reads only what its cache lacks."""
        start = min(_shared(self.cached, text), len(text) - rows)
        assert rows in (1, len(text) - start), "llama.cpp gives the last logits or all"
        self.engine.forget(self.context, start)
        new, self.cached = torch.tensor([text[start:]]), text
        self.seconds += self.engine.decode(self.context, new, start, all_logits=rows > 1)
        return self.engine.logits(self.context, rows)

    def draft(self, text: list[int], length: int, least_confidence: float) -> list[int]:
        guesses: list[int] = []
        while len(guesses) < length:
            ((token, confidence),) = _picks(self.read(text + guesses))
            if confidence < least_confidence:
                break
            guesses.append(token)
        return guesses


class Speculation:
    """Rates every kind of draft by replaying it at measured costs, and offers the best to time."""

    def __init__(self, model: Model, assistant: Model | None, sample: Rehearsal) -> None:
        self._model, self._assistant = model, assistant
        self._rows = [1, *(it + 1 for it in _LENGTHS)]
        self._costs = _costs(model, sample, self._rows)
        self._guess_cost = min(_costs(assistant, sample, [1] * 4)) if assistant else 0

    def with_lookup(self, rehearsal: Rehearsal) -> Way:
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        @cache
        def longest(fewest: int, most: int, known: int) -> list[int]:
            text = rehearsal.tokens[0, :known].tolist()
            if not any(text[it : it + fewest] == text[-fewest:] for it in range(known - fewest)):
                return []
            return LlamaPromptLookupDecoding(most, max(_LENGTHS))(np.array(text)).tolist()

        def drafter(length: int, ngrams: tuple[int, int]) -> Drafter:
            return lambda text: longest(*ngrams, len(text))[:length]

        def estimate(kind: tuple[int, tuple[int, int]]) -> float:
            return sum(self._cost(it) for _, it in steps(rehearsal, drafter(*kind)))

        length, (fewest, most) = min(itertools.product(_LENGTHS, _NGRAMS), key=estimate)
        draft = drafter(length, (fewest, most))
        return Way(f"{length}, n={fewest}-{most}", lambda: [self._check_drafts(rehearsal, draft)])

    def with_assistant(self, rehearsal: Rehearsal) -> Way:
        case, assistant = rehearsal.case, self._assistant
        assert assistant is not None
        with assistant.after_prompt(rehearsal) as reader:
            picks = _picks(reader.read(rehearsal.tokens[0].tolist(), case.steps))

        def estimate(kind: tuple[int, float]) -> float:
            """After a wrong guess, the picks on the true text stand in for those on the draft."""
            length, least = kind

            def draft(text: list[int]) -> list[int]:
                ahead = picks[len(text) - 1 - case.prompt :][:length]
                return [it for it, _ in itertools.takewhile(lambda it: it[1] >= least, ahead)]

            return sum(
                self._cost(it) + self._guess_cost * min(len(it) + 1, length)
                for _, it in steps(rehearsal, draft)
            )

        length, least = min(itertools.product(_LENGTHS, _LEAST_CONFIDENCES), key=estimate)
        timed = partial(self.time_with_assistant, rehearsal, length, least)
        return Way(f"{length}, p={least}", timed)

    def time_with_assistant(self, rehearsal: Rehearsal, length: int, least: float) -> list[float]:
        assert self._assistant is not None
        with self._assistant.after_prompt(rehearsal) as reader:

            def draft(text: list[int]) -> list[int]:
                return reader.draft(text, min(length, rehearsal.tokens.numel() - len(text)), least)

            return [self._check_drafts(rehearsal, draft) + reader.seconds]

    def _check_drafts(self, rehearsal: Rehearsal, draft: Drafter) -> float:
        with self._model.after_prompt(rehearsal) as reader:
            for text, guesses in steps(rehearsal, draft):
                logits = reader.read(text + guesses, 1 + len(guesses))
        check_agreement(rehearsal, logits[-1:], self._model.setting)
        return reader.seconds

    def _cost(self, guesses: list[int]) -> float:
        return float(np.interp(1 + len(guesses), self._rows, self._costs))


def steps(rehearsal: Rehearsal, draft: Drafter) -> Iterator[tuple[list[int], list[int]]]:
    """The text so far, and the guesses that a step checks after it."""
    text, known = rehearsal.tokens[0].tolist(), rehearsal.case.prompt + 1
    while known <= len(text):
        guesses = draft(text[:known])[: len(text) - known]
        yield text[:known], guesses
        known += 1 + _shared(guesses, text[known:])


def _costs(model: Model, sample: Rehearsal, rows: Sequence[int]) -> list[float]:
    """The seconds of a step with each number of rows: the lesser of two, some time apart."""
    prompt, text = sample.case.prompt, sample.tokens[0].tolist()
    with model.after_prompt(sample) as reader:

        def cost(count: int) -> float:
            reader.seconds = 0
            reader.read(text[:prompt] + (text * count)[:count], count)
            return reader.seconds

        return list(map(min, [*map(cost, rows)], [*map(cost, rows)]))


def _picks(logits: torch.Tensor) -> list[tuple[int, float]]:
    """Each row's likeliest token, and the confidence in it."""
    values, tokens = logits.topk(_CANDIDATES)
    return list(zip(tokens[:, 0].tolist(), values.softmax(1)[:, 0].tolist(), strict=True))


def _shared(a: list[int], b: list[int]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
