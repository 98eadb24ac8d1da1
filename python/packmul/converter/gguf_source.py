"""A GGUF as the input: its tensors keep their names and its metadata stays."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from packmul import Error
from packmul.checkpoints import Checkpoint, transposed
from packmul.checkpoints.writing import scale_name_of
from packmul.converter.source import Source, SourceTensor
from packmul.converter.writing import FileDecision, written_format
from packmul.models.plan import is_quantized
from packmul.quantizers.fine_tunes import float32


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


def fold_scales(decisions: list[FileDecision], checkpoint: Checkpoint) -> list[FileDecision]:
    """Multiplies each `X.weight` that gets another format by `X.scale`, which then goes."""
    folded = {}
    for decision in decisions:
        tensor = decision.tensor
        has_scale = scale_name_of(tensor.name) in checkpoint
        if has_scale and is_quantized(tensor.format) and written_format(decision) != tensor.format:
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
    factors = float32(checkpoint[name]).reshape(-1, 1)
    rows_for_each = prod(tensor.shape[:-1]) // count

    def read(start: int, stop: int) -> Tensor:
        return (
            float32(tensor.read(start, stop)) * factors[torch.arange(start, stop) // rows_for_each]
        )

    return replace(tensor, read=read)
