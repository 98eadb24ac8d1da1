"""Picks tokens and ends sequences as transformers' loop does, with its processors and criteria.

They are skipped only at steps where they could not change the outcome.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopPLogitsWarper,
)

from packmul.fusion.steps import Steps

_ONLY_HIDE_STOPS = MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor
_BY_LENGTH_OR_STOP = MaxLengthCriteria, EosTokenCriteria


class Choices:
    def __init__(
        self, text: Tensor, ended: Tensor, processors: Any, criteria: Any, config: Any, output: Any
    ) -> None:
        self.texts: list[list[int]] = text.tolist()
        self.ended: list[bool] = ended.tolist()
        self._tensor, self._output, self._config = text, output, config
        self._criteria, self._processors = criteria, type(processors)(map(_quicker, processors))
        self._pads = any(hasattr(it, "eos_token_id") for it in criteria)
        self._pad = int(config._pad_token_tensor) if self._pads else 0

        keeps_scores = any(getattr(output, it, None) is not None for it in ("scores", "logits"))
        self._is_greedy = not config.do_sample and not keeps_scores
        self._is_greedy &= all(type(it) in _ONLY_HIDE_STOPS for it in processors)
        self._stops = {
            int(token)
            for it in (*processors, *criteria)
            if type(it) in (*_ONLY_HIDE_STOPS, EosTokenCriteria)
            for token in it.eos_token_id.flatten()
        }
        self._usual_length = 0.0
        if all(type(it) in _BY_LENGTH_OR_STOP for it in criteria):
            names = "max_length", "max_position_embeddings"
            limits = (getattr(it, name, None) or inf for it in criteria for name in names)
            self._usual_length = min(limits, default=inf)
        self.calls_back = not self._is_greedy or not self._usual_length

    def text(self) -> Tensor:
        if (known := self._tensor.shape[1]) < len(self.texts[0]):
            more = self._tensor.new_tensor([it[known:] for it in self.texts])
            self._tensor = torch.cat([self._tensor, more], 1)
        return self._tensor

    def pick(self, steps: Steps, first_row: int) -> list[int]:
        """Appends a token to each text."""
        tokens = steps.likeliest(first_row, len(self.texts)) if self._is_greedy else None
        if tokens is None or not self._stops.isdisjoint(tokens):
            tokens = self._by_scores(steps.logits(first_row, len(self.texts)))
        for i, text in enumerate(self.texts):
            if self._pads and self.ended[i]:
                tokens[i] = self._pad
            text.append(tokens[i])
        return tokens

    def have_ended(self) -> bool:
        is_usual = len(self.texts[0]) < self._usual_length and all(
            ended or text[-1] not in self._stops
            for text, ended in zip(self.texts, self.ended, strict=True)
        )
        if not is_usual:
            found = self._criteria(self.text(), getattr(self._output, "scores", None))
            self.ended = (found | torch.tensor(self.ended)).tolist()
            for text, token in zip(self.texts, self.text()[:, -1].tolist(), strict=True):
                text[-1] = token  # a criterion may have written to it
        return all(self.ended)

    def _by_scores(self, logits: Tensor) -> list[int]:
        scores = self._processors(self.text(), logits)
        for name, row in ("scores", scores), ("logits", logits):
            if (earlier := getattr(self._output, name, None)) is not None:
                setattr(self._output, name, (*earlier, row))
        if self._config.do_sample:
            return torch.multinomial(scores.softmax(-1), 1).flatten().tolist()
        tokens: list[int] = scores.argmax(-1).tolist()
        return tokens


def _quicker(processor: Any) -> Any:
    is_top_p = type(processor) is TopPLogitsWarper and processor.filter_value == -inf
    return partial(_on_candidates, processor) if is_top_p else processor


def _on_candidates(processor: Callable[..., Tensor], input_ids: Tensor, scores: Tensor) -> Tensor:
    """Top-p would sort the whole vocabulary, though top-k has left only a few tokens."""
    (columns,) = (scores != -inf).any(0).nonzero(as_tuple=True)
    if len(columns) == 0:
        return scores
    return scores.index_copy(1, columns, processor(input_ids, scores[:, columns]))
