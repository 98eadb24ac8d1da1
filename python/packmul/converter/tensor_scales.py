"""Gives nvfp4 weights the tensor scale that they need, as `X.scale`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from packmul import PackedTensor, format_info, from_blocks
from packmul._storage.tensor_scales import FORMAT, row_peaks, scale_for_peaks
from packmul.checkpoints.writing import scale_name_of
from packmul.converter import image_models
from packmul.converter.plan import VECTOR, Decision
from packmul.converter.source import Source, SourceTensor, dense
from packmul.devices import cpu
from packmul.models.architectures import ARCHITECTURES

_SAME_SIZE = "iq4_nl"
_NO_PLACE = "nvfp4 needs a tensor scale here, which the file's reader would not apply"
_SCALED_ARCHITECTURES = [name for name, it in ARCHITECTURES.items() if it.applies_tensor_scales]
# For other layers llama.cpp refuses the scale.
_SCALED_LAYER = re.compile(
    r"(blk\.\d+\.(attn_([qkv]|qkv|output)|ffn_(gate|up|down))|output)\.weight"
)


def with_tensor_scales(decisions: list[Decision], source: Source) -> Iterator[Decision]:
    """Reads each such weight once more, for its peaks. Parts that the model joins share a scale."""
    names = {decision.tensor.name for decision in decisions}
    wanting = {it.tensor.name: it.tensor for it in decisions if _may_need_scale(it)}
    peaks: dict[object, list[Tensor]] = defaultdict(list)
    for name, tensor in wanting.items():
        peaks[tensor.matrix or name] += [row_peaks(dense(it)) for it in tensor.slabs()]
    scales = {weight: scale_for_peaks(torch.cat(parts)) for weight, parts in peaks.items()}
    for decision in decisions:
        tensor = decision.tensor
        scale = scales[tensor.matrix or tensor.name] if tensor.name in wanting else 1
        name = scale_name_of(tensor.name)
        if scale == 1:
            yield decision
        elif name in names or not _is_applied(tensor.name, source):
            yield replace(decision, format=_SAME_SIZE, reason=_NO_PLACE)
        else:
            yield replace(decision, tensor=_divided(tensor, scale))
            yield Decision(_number(name, scale), "f32", None, VECTOR)


def without_own_scale(rows: Tensor) -> Tensor:
    """A few small rows may take a scale of their own, where the file has one for all."""
    if not isinstance(rows, PackedTensor) or rows.scale == 1:
        return rows
    weight = cpu.quantize(dense(rows), format_info(rows.format))
    return from_blocks(cpu.to_blocks(weight), rows.format, rows.shape)


def _may_need_scale(decision: Decision) -> bool:
    return decision.format == FORMAT and decision.is_rounded and decision.tensor.size > 0


def _is_applied(name: str, source: Source) -> bool:
    if source.is_for_llama_cpp:
        return source.architecture in _SCALED_ARCHITECTURES and bool(_SCALED_LAYER.fullmatch(name))
    return source.architecture not in image_models.ARCHITECTURES


def _divided(tensor: SourceTensor, scale: float) -> SourceTensor:
    return replace(tensor, read=lambda start, stop: dense(tensor.read(start, stop)) / scale)


def _number(name: str, value: float) -> SourceTensor:
    values = torch.tensor([[value]], dtype=torch.float32, device="cpu")
    return SourceTensor(name, (1,), "f32", 0, lambda start, stop: values)
