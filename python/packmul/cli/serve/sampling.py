"""Picks one request's tokens from its logits, with its own settings and random numbers."""

from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from packmul import Error
from packmul.cli.serve.bodies import Body

# Dividing by less could overflow, and would all but always give the likeliest token.
_LEAST_TEMPERATURE = 1e-5
_BLOCK = 128


class Sampler:
    def __init__(self, body: Body, defaults: Any, prompt: list[int]) -> None:
        """What the body leaves out comes from `defaults`, the model's generation settings."""

        def setting(name: str, neutral: float) -> Any:
            values = getattr(body, name), getattr(defaults, name, None), neutral
            return next(it for it in values if it is not None)

        self._body, self._prompt_length = body, len(prompt)
        self._tokens = torch.tensor([prompt])
        self._processors: list[Any] = []
        if body.logit_bias:
            biases = {(token,): bias for token, bias in body.logit_bias.items()}
            self._processors.append(transformers.SequenceBiasLogitsProcessor(biases))  # type: ignore[arg-type]
        if (penalty := float(setting("repetition_penalty", 1))) != 1:
            self._processors.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
        if body.frequency_penalty or body.presence_penalty:
            self._processors.append(self._penalize_answer)

        self._random: np.random.Generator | None = None
        if (temperature := float(setting("temperature", 1))) < _LEAST_TEMPERATURE:
            return
        self._random = np.random.default_rng(None if body.seed is None else body.seed % 2**64)
        self._processors.append(transformers.TemperatureLogitsWarper(temperature))
        if (top_k := setting("top_k", 0)) > 0:
            self._processors.append(transformers.TopKLogitsWarper(top_k))
        if (top_p := setting("top_p", 1)) < 1:
            self._processors.append(lambda _, scores: _nucleus(scores, top_p))
        if min_p := setting("min_p", 0):
            self._processors.append(transformers.MinPLogitsWarper(min_p))

    def pick(self, logits: Tensor) -> int:
        scores = logits[None]
        for processor in self._processors:
            scores = processor(self._tokens, scores)
        # Either takes PyTorch several times as long, which counts with a large vocabulary.
        if self._random is None:
            token = int(scores.numpy().argmax())
        else:
            token = _draw(scores[0].softmax(-1).numpy(), self._random.random())
        self._tokens = torch.cat([self._tokens, torch.tensor([[token]])], 1)
        return token

    def _penalize_answer(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """OpenAI's two penalties, for which transformers has no processor."""
        counts = tokens[0, self._prompt_length :].bincount(minlength=scores.shape[1])
        body = self._body
        return scores - body.frequency_penalty * counts - body.presence_penalty * (counts > 0)


def _draw(probabilities: NDArray[np.float32], uniform: float) -> int:
    """Inverts the cumulative distribution: over blocks of tokens, then within one block."""
    if np.isnan(probabilities[0]):
        raise Error("the model's logits are not finite")
    blocks = np.add.reduceat(probabilities, np.arange(0, len(probabilities), _BLOCK))
    block, uniform = _interval(blocks, uniform)
    return block * _BLOCK + _interval(probabilities[block * _BLOCK :][:_BLOCK], uniform)[0]


def _interval(weights: NDArray[np.float32], fraction: float) -> tuple[int, float]:
    """The weight in which this fraction of their sum lies, and the fraction within that weight."""
    edges = np.append(0, weights.cumsum(dtype=np.float64))
    point = min(fraction * edges[-1], np.nextafter(edges[-1], 0))
    index = int(edges.searchsorted(point, side="right")) - 1
    return index, (point - edges[index]) / weights[index]


def _nucleus(scores: Tensor, top_p: float) -> Tensor:
    """transformers' `TopPLogitsWarper` sorts indices too, which can take longer than the step."""
    ascending = torch.from_numpy(np.sort(scores[0].numpy()))
    dropped = int(torch.searchsorted(ascending.softmax(0).cumsum(0)[:-1], 1 - top_p, right=True))
    return scores.masked_fill(scores < ascending[dropped], -torch.inf)
