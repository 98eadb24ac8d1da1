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
from packmul.conversion.fine_tunes import MORE_BITS
from packmul.converter.plan import Decision
from packmul.converter.source import Source, SourceTensor, dense, is_quantized


def gguf_source(checkpoint: Checkpoint) -> Source:
    tensors = [
        SourceTensor(
            info.name,
            info.stored_shape or (1,),
            info.format,
            info.nbytes,
            partial(checkpoint.read_rows, info.name),
            orig_shape=None if info.shape == info.stored_shape else info.shape,
        )
        for info in map(checkpoint.info, checkpoint)
    ]
    return Source(tensors, dict(checkpoint.metadata))


def untransposed(tensor: SourceTensor) -> SourceTensor:
    """A weight that `save` stored transposed, under its own name and shape; or the tensor."""
    shape = tensor.orig_shape or tensor.shape
    if not tensor.name.endswith(transposed.SUFFIX) or len(shape) < 2:
        return tensor
    *leading, rows, columns = shape

    def read(start: int, stop: int) -> Tensor:
        values = dense(tensor.read(0, prod(tensor.shape[:-1]))).reshape(shape)
        return values.mT.reshape(-1, rows)

    name, all_rows = tensor.name.removesuffix(transposed.SUFFIX), prod(leading) * columns
    shape_now = (*leading, columns, rows)
    return SourceTensor(name, shape_now, "f32", tensor.nbytes, read, all_rows, None, tensor.format)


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
        layer, _, role = tensor.name.rpartition(".")
        has_scale = role == "weight" and f"{layer}.scale" in checkpoint
        if has_scale and decision.is_changed and is_quantized(tensor.format):
            folded[tensor.name] = replace(decision, tensor=with_scale(tensor, checkpoint, layer))
    gone = {name.removesuffix("weight") + "scale" for name in folded}
    return [folded.get(d.tensor.name, d) for d in decisions if d.tensor.name not in gone]


def with_scale(tensor: SourceTensor, checkpoint: Checkpoint, layer: str) -> SourceTensor:
    """The layer's weight, read as float32 values that are multiplied by its scale."""
    name = f"{layer}.scale"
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
