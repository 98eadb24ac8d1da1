"""Guesses at the next tokens, each as long as is likely to pay, and the step that checks them.

A step computes the logits of a draft too, which serve for as long as the tokens that are picked
are the draft's. A row's bits do not depend on the others in so small a call, so the tokens are
those of plain decoding.
"""

import os
from collections.abc import Callable
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from packmul._base.tensors import NativeMatrix
from packmul._native import Error
from packmul.fusion.sampler import Sampler
from packmul.fusion.steps import INDEPENDENT_ROWS, Steps

_NGRAM_SIZES = 4, 3, 2, 1
_LONGEST_MATCH = 12
# Of a drafted token, in plain steps.
_USUAL_PRICE = 0.05
_GROWTH = 0.006
#: A chance counts to this power, since the guesses that look best are the most overrated.
_DOUBT = 1.25
_PLAIN_INTERVAL = 4


def may_draft() -> bool:
    return os.environ.get("PACKMUL_SPECULATE") != "0"


def run_step(
    steps: Steps,
    drafts: "Drafts | None",
    texts: list[list[int]],
    pick: Callable[[int], bool],
    *,
    calls_back: bool,
) -> bool:
    """`pick` appends to the texts by the logits at a row. It and this return whether they go on.

    With `calls_back`, it may run code that changes the model.
    """
    draft = []
    if steps.prepare(may_have_changed=calls_back) and drafts is not None:
        # A prompt that comes with its embeddings may have ids that stand for no token.
        guessed = drafts.propose(texts[0], INDEPENDENT_ROWS - 1)
        draft = list(takewhile(steps.vocabulary.__contains__, guessed))
    start = perf_counter()
    steps.run([text[-1] for text in texts] + draft)
    if drafts is not None:
        drafts.costs.note(perf_counter() - start, len(draft))
    row = 0
    try:
        while pick(row):
            if row == len(draft) or texts[0][-1] != draft[row]:
                return True
            if calls_back and not steps.is_current():
                return True
            row += 1
        return False
    finally:
        steps.take_back(len(draft) - row)


class Rate:
    """A share that follows what it has seen of late."""

    def __init__(self, prior: float) -> None:
        self._sum, self._count = 3 * prior, 3.0

    def add(self, value: float) -> None:
        self._sum, self._count = 0.95 * self._sum + value, 0.95 * self._count + 1

    @property
    def value(self) -> float:
        return self._sum / self._count


class Costs:
    """What checking a draft costs on this model and machine, in plain steps.

    Each token costs more than the last, as less of it hides behind the wait for the weights. Beyond
    that it has a price that is learnt, which is high where it needs experts of its own.
    """

    def __init__(self) -> None:
        self.step_seconds = 0.0
        self._price, self._evidence = _USUAL_PRICE, 0.0
        self._since_plain = 0

    def of(self, drafted: int) -> float:
        return 1 + drafted * (self._price + _GROWTH * drafted)

    def pays(self, drafted: int, expected: float, chance: float, spent: float = 0) -> bool:
        """Whether one more token, which has this chance and takes `spent` to guess, raises the
        rate of a step that is expected to give so many."""
        more = self.of(drafted + 1) - self.of(drafted) + spent
        doubted: float = chance**_DOUBT
        return doubted > more * expected / (self.of(drafted) + drafted * spent)

    def wants_plain_step(self, expected: float) -> bool:
        """Only such a step tells a dear draft from a slow machine. It waits for a poor guess."""
        return self._since_plain >= _PLAIN_INTERVAL * expected**2 or not self.step_seconds

    def note(self, seconds: float, drafted: int) -> None:
        self._since_plain = self._since_plain + 1 if drafted else 0
        if not drafted:
            known = self.step_seconds or seconds
            self.step_seconds = min(0.7 * known + 0.3 * seconds, 1.1 * known, 1.2 * seconds)
            # One slow check must not end all drafts, and with them all measurements.
            self._price -= 0.005 * max(0, self._price - _USUAL_PRICE)
            return
        # Least squares that forget, with a limit on what an interrupted step can do.
        error = min(seconds / self.step_seconds - self.of(drafted), self.of(drafted))
        self._evidence = 0.95 * self._evidence + drafted**2
        self._price = max(0, self._price + error * drafted / (self._evidence + 2))


class Drafts:
    """For one text, which may grow to `room` tokens. Nothing here ever changes a token."""

    def __init__(self, room: int, sampler: Sampler, assistant: Any = None) -> None:
        self._room, self._text = room, list[int]()
        self._ngrams, self.costs = NgramDrafts(), Costs()
        self._assistant = None if assistant is None else AssistantDrafts(assistant, sampler)

    def propose(self, text: list[int], most: int) -> list[int]:
        self._text = self._text or text[:-1]
        for token in text[len(self._text) :]:
            self._text.append(token)
            self._ngrams.note(self._text)
            if self._assistant is not None:
                self._assistant.note(self._text)
        most = min(most, self._room - len(text) - 1)
        draft, expected = self._ngrams.propose(text, most, self.costs)
        asks_assistant = self._assistant is not None and expected < 2.5
        if self.costs.wants_plain_step(max(expected, 2) if asks_assistant else expected):
            return []
        if self._assistant is not None and asks_assistant:
            return self._assistant.propose(text, most, self.costs) or draft
        return draft


class NgramDrafts:
    """Proposes what followed the last time that the text ended as it does now.

    The longer the match, the likelier that is. The chances are learnt from every token, also
    where none was proposed, so a text without repeats costs nothing.
    """

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._chances = [Rate(1 - 0.87 * 0.8**size) for size in range(_LONGEST_MATCH + 1)]
        #: How far the high chances have come true. Long matches are too rare to learn alone.
        self._trust = Rate(1)
        self._guess: tuple[int, int] | None = None  # a place, and the length of its match

    def note(self, text: list[int]) -> None:
        """Is called with each new token."""
        if self._guess is not None:
            place, length = self._guess
            chance, is_right = self._chances[length], text[place] == text[-1]
            if chance.value > 0.5:
                self._trust.add(is_right / chance.value)
            chance.add(is_right)
        for size in _NGRAM_SIZES:
            first = max(self._indexed, size)
            runs = zip(*(text[first - size + i : -1] for i in range(size)), strict=False)
            self._ends.update(zip(runs, range(first, len(text)), strict=False))
        self._indexed = len(text)
        places = [self._ends.get(tuple(text[-size:])) for size in _NGRAM_SIZES]
        if self._guess is not None:
            places.insert(0, self._guess[0] + 1)
        matches = [(it, _match_length(text, it)) for it in places if it is not None]
        # Where none matches, one token may have been replaced, as a value is in a record.
        self._guess = max(matches, key=lambda it: it[1], default=None)

    def propose(self, text: list[int], most: int, costs: Costs) -> tuple[list[int], float]:
        """Also gives the number of tokens that a step with this draft is expected to give."""
        if self._guess is None:
            return [], 1
        (place, length), draft = self._guess, list[int]()
        chance, expected = min(1, self._trust.value), 1.0
        source = text[place : place + most]
        while len(draft) < most:
            chance *= self._chances[min(length + len(draft), _LONGEST_MATCH)].value
            if not costs.pays(len(draft), expected, chance):
                break
            draft.append(source[len(draft) % len(source)])
            expected += chance
        return draft, expected


def _match_length(text: list[int], place: int) -> int:
    most = min(place, _LONGEST_MATCH)
    return next((i for i in range(most) if text[place - 1 - i] != text[-1 - i]), most)


class AssistantDrafts:
    """Proposes what a smaller model with the same vocabulary would write.

    It draws with the noise that the model will get, so they agree far more often than by chance.
    """

    def __init__(self, assistant: Any, sampler: Sampler) -> None:
        self._assistant, self._sampler = assistant, sampler
        self._steps = Steps(assistant, [DynamicCache()])
        self._fed: list[int] = []
        self._seconds = 0.0  # of its last step with one token
        #: How often a token is accepted, by the assistant's own confidence in fifths.
        self._chances = [Rate((i + 1) / 5.5) for i in range(5)]
        self._overall = Rate(0.7)
        self._pending: list[tuple[int, Rate]] = []

    def note(self, text: list[int]) -> None:
        if not self._pending:
            # It must get to try again, in case the text has become easier.
            self._overall.add(self._overall.value + 0.1)
            return
        token, chance = self._pending.pop(0)
        for rate in chance, self._overall:
            rate.add(token == text[-1])
        if token != text[-1]:
            self._pending.clear()

    def propose(self, text: list[int], most: int, costs: Costs) -> list[int]:
        limit = getattr(self._assistant.config, "max_position_embeddings", None)
        most = most if limit is None else min(most, limit - len(text))
        self._pending, draft, chance, expected = [], list[int](), 1.0, 1.0
        while len(draft) < most:
            spent = self._seconds / costs.step_seconds
            if not costs.pays(len(draft), expected, chance * self._overall.value, spent):
                break
            logits = self._next_logits(longer := text + draft)
            try:
                confidence, token = self._pick(logits, longer)
            except Error:  # logits that are not finite must not end the model's answer
                break
            rate = self._chances[min(4, int(5 * confidence))]
            self._pending.append((token, rate))
            if not costs.pays(len(draft), expected, chance := chance * rate.value):
                break
            draft.append(token)
            expected += chance
        return draft

    def _next_logits(self, text: list[int]) -> NativeMatrix:
        steps, same = self._steps, min(len(self._fed), len(text) - 1)
        while self._fed[:same] != text[:same]:
            same -= 1
        steps.take_back(len(self._fed) - same)
        if len(text) - same > INDEPENDENT_ROWS:
            steps.read(text[same:-1])
            same = len(text) - 1
        start, new = perf_counter(), text[same:]
        steps.prepare(may_have_changed=False)
        steps.run(new)
        logits = steps.native_logits(len(new) - 1, 1)
        if len(new) == 1:
            self._seconds = min(seconds := perf_counter() - start, 1.05 * self._seconds or seconds)
        self._fed = text
        return logits

    def _pick(self, logits: NativeMatrix, text: list[int]) -> tuple[float, int]:
        """Its probability, and the token."""
        scores = np.empty(logits[2], np.float32)
        (token,) = self._sampler.pick(logits, [text], scores)
        return float(torch.from_numpy(scores).softmax(0)[token].nan_to_num()), token
