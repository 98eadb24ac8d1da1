"""Gives nvfp4 weights the tensor scale that they need, as `X.scale`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from packmul import PackedTensor, format_info, from_blocks
from packmul._storage.tensor_scales import FORMAT, row_peaks, scale_for_peaks
from packmul.converter import image_models
from packmul.converter.plan import VECTOR, Decision
from packmul.converter.source import Source, SourceTensor, dense
from packmul.devices import cpu

_SAME_SIZE = "iq4_nl"
_NO_PLACE = "nvfp4 needs a tensor scale here, which the file's reader would not apply"
# For other layers and architectures, llama.cpp refuses the scale, or loads and ignores it.
_SCALED_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_SCALED_LAYER = re.compile(r"blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))\.weight")


def with_tensor_scales(decisions: list[Decision], source: Source) -> Iterator[Decision]:
    """Reads each such weight once more, for its peaks."""
    names = {decision.tensor.name for decision in decisions}
    for decision in decisions:
        tensor, scale = decision.tensor, 1.0
        if decision.format == FORMAT and decision.is_rounded and tensor.size:
            scale = scale_for_peaks(torch.cat([row_peaks(dense(it)) for it in tensor.slabs()]))
        name = tensor.name.removesuffix("weight") + "scale"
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


def _is_applied(name: str, source: Source) -> bool:
    if source.is_for_llama_cpp:
        return source.architecture in _SCALED_ARCHITECTURES and bool(_SCALED_LAYER.fullmatch(name))
    return name.endswith(".weight") and source.architecture not in image_models.ARCHITECTURES


def _divided(tensor: SourceTensor, scale: float) -> SourceTensor:
    return replace(tensor, read=lambda start, stop: dense(tensor.read(start, stop)) / scale)


def _number(name: str, value: float) -> SourceTensor:
    values = torch.tensor([[value]], dtype=torch.float32, device="cpu")
    return SourceTensor(name, (1,), "f32", 0, lambda start, stop: values)
