"""Picks tokens and ends sequences as transformers' processors and criteria say.

The core stands in for the processors that it knows. Criteria are skipped only at steps where they
could not change the outcome.
"""

from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from packmul._base.tensors import cpu_values, native_matrix
from packmul.fusion.hiding import hidden_by, quickened
from packmul.fusion.sampler import Sampler, draw_seed
from packmul.fusion.steps import Steps

#: With the setting that each holds, from the last that the core applies to the first.
_WARPERS: dict[Any, str] = {
    MinPLogitsWarper: "min_p",
    TopPLogitsWarper: "top_p",
    TopKLogitsWarper: "top_k",
    TemperatureLogitsWarper: "temperature",
}
_FLOAT32 = torch.finfo(torch.float32)
_BY_LENGTH_OR_STOP = MaxLengthCriteria, EosTokenCriteria


class Choices:
    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self.texts: list[list[int]] = prompt.tolist()
        self._tensor, self._ended = prompt, [False] * len(prompt)
        self._criteria, self._processors, self._samples = criteria, processors, config.do_sample
        self._start = prompt.shape[1], draw_seed() if config.do_sample else 0
        self._share_out_processors()
        self._pads = any(hasattr(it, "eos_token_id") for it in criteria)
        self._pad = int(config._pad_token_tensor) if self._pads else 0

        #: The scores and the logits of each step, if the caller wants them.
        self.records: dict[str, tuple[Tensor, ...]] = {
            name: ()
            for name in ("scores", "logits")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        self._stops = {
            int(token)
            for it in criteria
            if type(it) is EosTokenCriteria
            for token in it.eos_token_id.flatten()
        }
        self._usual_length = 0.0
        if all(type(it) in _BY_LENGTH_OR_STOP for it in criteria):
            names = "max_length", "max_position_embeddings"
            limits = (getattr(it, name, None) or inf for it in criteria for name in names)
            self._usual_length = min(limits, default=inf)
        self.calls_back = bool(self._in_python) or not self._usual_length

    def text(self) -> Tensor:
        if (known := self._tensor.shape[1]) < len(self.texts[0]):
            more = self._tensor.new_tensor([it[known:] for it in self.texts], dtype=torch.long)
            self._tensor = torch.cat([self._tensor, more], 1)
        return self._tensor

    def pick(self, steps: Steps, first_row: int, *, may_have_changed: bool) -> list[int]:
        """Appends a token to each text."""
        if may_have_changed:
            self._share_out_processors()  # a streamer may have changed a setting
        if self.calls_back or self.records or self._in_python:
            return self.pick_from(steps.logits(first_row, len(self.texts)))
        logits = steps.native_logits(first_row, len(self.texts))
        return self._append(self.sampler.pick(logits, self.texts))

    def pick_from(self, logits: Tensor) -> list[int]:
        given = self._in_python(self.text(), logits)
        given = cpu_values("generate", "the result of a logits processor", given).float()
        if self._in_python:
            self._note_writes()
        self._share_out_processors()  # the caller's code may have changed a setting
        scores = given.new_empty(given.shape) if "scores" in self.records else None
        tokens = self.sampler.pick(
            native_matrix(given), self.texts, None if scores is None else scores.numpy()
        )
        for name, rows in ("scores", scores), ("logits", logits):
            if rows is not None and name in self.records:
                self.records[name] += (rows,)
        return self._append(tokens)

    def have_ended(self) -> bool:
        is_usual = len(self.texts[0]) < self._usual_length and all(
            ended or text[-1] not in self._stops
            for text, ended in zip(self.texts, self._ended, strict=True)
        )
        if not is_usual:
            found = self._criteria(self.text(), self.records.get("scores"))
            self._ended = (found | torch.tensor(self._ended)).tolist()
            self._note_writes()
        return all(self._ended)

    def _note_writes(self) -> None:
        """What a processor or a criterion writes to the ids stays in the text."""
        for text, written in zip(self.texts, self._tensor.tolist(), strict=True):
            text[:] = written

    def _append(self, tokens: list[int]) -> list[int]:
        for i, text in enumerate(self.texts):
            if self._pads and self._ended[i]:
                tokens[i] = self._pad
            text.append(tokens[i])
        return tokens

    def _share_out_processors(self) -> None:
        """The core takes them from the end of the list, for as long as they are in its order."""
        self.sampler, rest = Sampler(*self._start), list(self._processors)
        if self._samples:
            self.sampler.temperature = 1
            _take_warpers(rest, self.sampler)
        while rest and _take_processor(rest[-1], self.sampler, len(self.texts)):
            rest.pop()
        self._in_python = type(self._processors)(quickened(rest, self.sampler.prompt_length))


def _take_warpers(processors: list[Any], sampler: Sampler) -> None:
    for kind, name in _WARPERS.items():
        if not processors or type(processors[-1]) is not kind:
            continue
        last = processors[-1]
        if getattr(last, "filter_value", -inf) != -inf:
            return
        if name == "temperature" and not _FLOAT32.tiny < last.temperature < _FLOAT32.max:
            return
        if name in ("min_p", "top_p"):
            if sampler.min_p and sampler.min_kept != last.min_tokens_to_keep:
                return
            sampler.min_kept = last.min_tokens_to_keep
        setattr(sampler, name, getattr(processors.pop(), name))


def _take_processor(processor: Any, sampler: Sampler, batch: int) -> bool:
    """These give the same scores in any order."""
    if type(processor) is RepetitionPenaltyLogitsProcessor:
        start = processor.prompt_ignore_length
        ignored = start.tolist() if isinstance(start, Tensor) else [start or 0] * batch
        if len(ignored) != batch or min(ignored) < 0 or sampler.repetition_penalty != 1:
            return False
        sampler.repetition_penalty, sampler.ignored = processor.penalty, ignored
        return True
    if (found := hidden_by(processor, sampler.prompt_length)) is None:
        return False
    tokens, until = found
    sampler.delayed += [(it, until) for it in tokens]
    return True
