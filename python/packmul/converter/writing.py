"""A GGUF as the sink: fits a plan to what the file can hold, and streams the tensors into it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import lcm, prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul import Error, PackedTensor, _native, format_info, from_blocks
from packmul._base.heap import HeapTrimmer
from packmul._base.progress import progress_bar
from packmul._storage import tensor_scales
from packmul.checkpoints import GGUFWriter
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.transposed import SUFFIX
from packmul.checkpoints.writing import scale_name_of
from packmul.converter import image_models
from packmul.converter.source import Source, SourceTensor, in_memory, transposed
from packmul.devices import cpu
from packmul.models.architectures import ARCHITECTURES
from packmul.models.plan import Decision, is_quantized
from packmul.models.report import VECTOR, WeightReport
from packmul.quantizers.fine_tunes import float32

FileDecision = Decision[SourceTensor]

_LIKE_NVFP4 = "iq4_nl"
_NO_PLACE = "nvfp4 needs a tensor scale here, which the file's reader would not apply"
_SCALED_ARCHITECTURES = [name for name, it in ARCHITECTURES.items() if it.applies_tensor_scales]
# For other layers llama.cpp refuses the scale.
_SCALED_LAYER = re.compile(
    r"(blk\.\d+\.(attn_([qkv]|qkv|output)|ffn_(gate|up|down))|output)\.weight"
)


def written_format(decision: FileDecision) -> str:
    return decision.format or decision.tensor.kept_format or decision.tensor.format


def written_bytes(decision: FileDecision) -> int:
    block_values, block_bytes = _native.gguf_block(written_format(decision))
    return decision.tensor.size // block_values * block_bytes


def with_joined_parts_alike(decisions: list[FileDecision]) -> list[FileDecision]:
    """A model holds its experts as one weight, so all get the most bits that one of them needs."""
    parts = [it for it in decisions if it.format and not it.is_named]
    parts.sort(key=lambda it: format_info(str(it.format)).bits)
    widest = {it.tensor.matrix: it for it in parts}

    def widened(decision: FileDecision) -> FileDecision:
        other = widest.get(decision.tensor.matrix, decision)
        if decision.is_named or other.format == decision.format:
            return decision
        return decision.in_format(str(other.format), other.more_bits)

    return list(map(widened, decisions))


def with_tensor_scales(
    decisions: list[FileDecision], source: Source, *, may_grow: bool
) -> Iterator[FileDecision]:
    """Gives nvfp4 weights the scale that they need, as `X.scale`, and reads them once more for it.

    Parts that the model joins share a scale.
    """
    names = {decision.tensor.name for decision in decisions}
    wanting = [it for it in decisions if it.format == tensor_scales.FORMAT and it.is_rounded]
    peaks: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in (decision.tensor for decision in wanting):
        peaks[tensor.matrix] += [tensor_scales.row_peaks(float32(it)) for it in tensor.slabs()]
    by_weight = {it: tensor_scales.scale_for_peaks(torch.cat(peaks[it])) for it in peaks}
    scales = {decision: by_weight[decision.tensor.matrix] for decision in wanting}
    for decision in decisions:
        tensor, scale = decision.tensor, scales.get(decision, 1)
        name = scale_name_of(tensor.name)
        if scale == 1:
            yield decision
        elif name in names or not _is_scale_applied(tensor.name, source):
            yield replace(decision, format=_LIKE_NVFP4, reason=_NO_PLACE).fitted(may_grow=may_grow)
        else:
            yield replace(decision, tensor=_divided(tensor, scale))
            number = torch.tensor([scale], dtype=torch.float32, device="cpu")
            yield Decision(in_memory(name, number, nbytes=0), reason=VECTOR)


def _is_scale_applied(name: str, source: Source) -> bool:
    if source.is_for_llama_cpp:
        return source.architecture in _SCALED_ARCHITECTURES and bool(_SCALED_LAYER.fullmatch(name))
    return source.architecture not in image_models.ARCHITECTURES


def _divided(tensor: SourceTensor, scale: float) -> SourceTensor:
    return tensor.then(lambda rows: float32(rows) / scale)


@contextmanager
def writing(
    path: Path, plan: Iterable[FileDecision], metadata: Mapping[str, Any], *, progress: bool
) -> Iterator[tuple[WeightReport, ...]]:
    """Writes all tensors. The file takes the old one's place when the block ends."""
    decisions = list(map(_upright_unless_packed, plan))
    named = {it.tensor.name + (SUFFIX if it.tensor.is_transposed else ""): it for it in decisions}
    contents = {
        name: (it.tensor.own_shape, written_format(it), _stored_shape(it))
        for name, it in named.items()
    }
    with GGUFWriter(path, contents, metadata) as writer:
        with progress_bar("Converting", sum(it.tensor.size for it in decisions), progress) as bar:
            for name, decision in named.items():
                for rows in _slabs(decision):
                    writer.write(name, _without_own_scale(rows))
                    bar.update(rows.numel())
        yield tuple(
            it.report(name, written_format(it), written_bytes(it)) for name, it in named.items()
        )


def _upright_unless_packed(decision: FileDecision) -> FileDecision:
    """Floats have no blocks, so they are stored under their own name and shape."""
    if is_quantized(written_format(decision)) or not decision.tensor.is_transposed:
        return decision
    return replace(decision, tensor=transposed(decision.tensor))


def _stored_shape(decision: FileDecision) -> tuple[int, ...]:
    tensor, length = decision.tensor, decision.row_length
    return tensor.shape if length == tensor.shape[-1] else (tensor.size // length, length)


def _slabs(decision: FileDecision) -> Iterator[Tensor]:
    if decision.packed is not None:
        yield decision.packed.flatten(0, -2)
        return
    tensor, length, format = decision.tensor, decision.row_length, written_format(decision)
    if length != tensor.shape[-1]:
        tensor = replace(tensor, row_group=lcm(length, tensor.shape[-1]) // tensor.shape[-1])
    first_row, heap = 0, HeapTrimmer(8 << 20)
    for slab in tensor.slabs():
        heap.count(4 * slab.numel())  # its values in float32
        rows = slab if length == tensor.shape[-1] else float32(slab).reshape(-1, length)
        with tensor.naming(first_row):
            if format == tensor.format:
                yield rows
            elif decision.is_rounded or decision.is_stochastic:
                yield from _quantized(decision, float32(rows), first_row)
            else:
                yield _narrowed(float32(rows), format)
        first_row += len(rows)


def _quantized(decision: FileDecision, rows: Tensor, first_row: int) -> list[Tensor]:
    """In pieces, where the rows belong to several experts with an importance each."""
    if decision.importance is None or decision.is_stochastic:
        return [decision.pack(rows, _without_own_scale)]
    importance = decision.importance.reshape(-1, rows.shape[-1])
    height = prod(decision.tensor.shape[:-1]) // len(importance)
    expert, offset = divmod(first_row, height)
    pieces = rows.tensor_split(list(range(height - offset, len(rows), height)))
    return [
        replace(decision, importance=part).pack(piece)
        for piece, part in zip(pieces, importance[expert:], strict=False)
    ]


def _narrowed(values: Tensor, format: str) -> Tensor:
    narrowed = values.to(PLAIN_DTYPES[format])
    if (overflows := narrowed.isinf() & values.isfinite()).any():
        first = float(values[overflows][0])
        raise Error(f"the value {first:g} is too large for {format}; bf16 or f32 would hold it")
    return narrowed


def _without_own_scale(rows: Any) -> Any:
    """A few small rows may take a scale of their own, where the file has one for all."""
    if not isinstance(rows, PackedTensor) or rows.scale == 1:
        return rows
    weight = cpu.quantize(float32(rows), format_info(rows.format))
    return from_blocks(cpu.to_blocks(weight), rows.format, rows.shape)
