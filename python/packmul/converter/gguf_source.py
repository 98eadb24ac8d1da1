"""A GGUF as the input: its tensors keep their names and its metadata stays."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from packmul import Error
from packmul.checkpoints import Checkpoint, transposed
from packmul.checkpoints.writing import scale_name_of
from packmul.converter.plan import Decision
from packmul.converter.source import Source, SourceTensor, dense, is_quantized
from packmul.quantizers.fine_tunes import MORE_BITS


def gguf_source(checkpoint: Checkpoint) -> Source:
    tensors = []
    for info in map(checkpoint.info, checkpoint):
        name = transposed.own_name(checkpoint, info.name)
        tensor = SourceTensor(
            name,
            info.stored_shape or (1,),
            info.format,
            info.nbytes,
            partial(checkpoint.read_rows, info.name),
            orig_shape=None if info.shape == info.stored_shape else info.shape,
            is_transposed=name != info.name,
        )
        tensors.append(tensor)
    return Source(tensors, dict(checkpoint.metadata))


def requantization_note(decisions: list[Decision]) -> list[str]:
    """A model that was fine-tuned while packed has no float one to be converted instead."""
    twice = Counter(
        decision.tensor.stored_format
        for decision in decisions
        if decision.is_changed
        and is_quantized(decision.tensor.stored_format)
        and is_quantized(decision.format)
        and decision.tensor.fine_tune is None
        and decision.more_bits != MORE_BITS
    )
    if not twice:
        return []
    counts = ", ".join(f"{count} {format}" for format, count in twice.most_common())
    return [
        f"Quantizing tensors that already are ({counts}) adds to their error; "
        "the float model would give a better file."
    ]


def fold_scales(decisions: list[Decision], checkpoint: Checkpoint) -> list[Decision]:
    """Multiplies each `X.weight` that gets another format by `X.scale`, which then goes."""
    folded = {}
    for decision in decisions:
        tensor = decision.tensor
        has_scale = scale_name_of(tensor.name) in checkpoint
        if has_scale and decision.is_changed and is_quantized(tensor.format):
            folded[tensor.name] = replace(decision, tensor=with_scale(tensor, checkpoint))
    gone = set(map(scale_name_of, folded))
    return [folded.get(d.tensor.name, d) for d in decisions if d.tensor.name not in gone]


def with_scale(tensor: SourceTensor, checkpoint: Checkpoint) -> SourceTensor:
    """The weight, read as float32 values that are multiplied by its scale."""
    name = scale_name_of(tensor.name)
    count = checkpoint.info(name).numel
    if count not in (1, prod(tensor.shape[:-2])):
        raise Error(
            f"{checkpoint.path}: tensor {name!r} has {count} values, which is neither one nor "
            f"one for each matrix of {tensor.name!r}"
        )
    factors = dense(checkpoint[name]).reshape(-1, 1)
    rows_for_each = prod(tensor.shape[:-1]) // count

    def read(start: int, stop: int) -> Tensor:
        return dense(tensor.read(start, stop)) * factors[torch.arange(start, stop) // rows_for_each]

    return replace(tensor, read=read)
