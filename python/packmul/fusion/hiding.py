"""The logits processors that only hide some tokens, for which they search the whole vocabulary."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)


def hidden_by(processor: Any, length: int) -> tuple[list[int], float] | None:
    """From a text of this length on: its tokens, and the length at which they may come again."""
    kind, until = type(processor), inf
    if kind is MinLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.min_length
    elif kind is MinNewTokensLengthLogitsProcessor:
        tokens = processor.eos_token_id
        until = processor.prompt_length_to_skip + processor.min_new_tokens
    elif kind is SuppressTokensLogitsProcessor:
        tokens = processor.suppress_tokens
    elif kind is SuppressTokensAtBeginLogitsProcessor and processor.begin_index <= length:
        tokens, until = processor.begin_suppress_tokens, processor.begin_index + 1
    else:
        return None
    return list(map(int, tokens.flatten().tolist())), until


def quickened(processors: list[Any], length: int) -> list[Any]:
    """They give the same scores, for texts of at least this length."""
    return [it if hidden_by(it, length) is None else _Hiding(it) for it in processors]


@dataclass
class _Hiding:
    processor: Any

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        length = input_ids.shape[-1]
        if (found := hidden_by(self.processor, length)) is None:
            return self.processor(input_ids, scores)
        tokens, until = found
        known = [it for it in tokens if 0 <= it < scores.shape[-1]] if length < until else []
        return scores.index_fill(-1, scores.new_tensor(known, dtype=torch.long), -inf)
