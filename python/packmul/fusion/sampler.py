"""The settings with which the core picks tokens, for `generate`, its assistant and the server."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray

from packmul import _native
from packmul._base.tensors import NativeMatrix


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


@dataclass
class Sampler:
    """Most fields are those of the core's `Sampling`. It keeps no state, so it can pick ahead."""

    prompt_length: int
    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    min_kept: int = 1
    repetition_penalty: float = 1
    #: So many tokens at the start of each text, such as padding, count for no penalty.
    ignored: Sequence[int] = ()
    frequency_penalty: float = 0
    presence_penalty: float = 0
    biases: list[tuple[int, float]] = field(default_factory=list)
    #: Tokens, each with the length that a text must have before it may come.
    delayed: list[tuple[int, float]] = field(default_factory=list)

    def pick(
        self,
        logits: NativeMatrix,
        texts: Sequence[list[int]],
        scores: NDArray[np.float32] | None = None,
    ) -> list[int]:
        """The next token of each of some equally long texts. `scores` gets what it was drawn by."""
        length, columns = len(texts[0]), logits[2]
        hidden = [(it, -inf) for it, least in self.delayed if length < least and 0 <= it < columns]
        filters = self.temperature, min(self.top_k, columns), self.top_p, self.min_p, self.min_kept
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        position, biases = length - self.prompt_length, self.biases + hidden
        if penalties == (1, 0, 0):
            texts = [[]] * len(texts)
        elif self.ignored:
            texts = [text[start:] for text, start in zip(texts, self.ignored, strict=True)]
        rows = [
            (*filters, self.seed + i, position, biases, text, *penalties)
            for i, text in enumerate(texts)
        ]
        return _native.sample(logits, rows, scores)
