"""Measures the tensors that two models share, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from packmul import Error, PackedTensor
from packmul._base.progress import progress_bar
from packmul.cli.compare.report import Comparison, Difference
from packmul.cli.compare.sides import Side
from packmul.converter.source import SourceTensor
from packmul.models.loading.fitting import shapes_agree

# PyTorch does not wake its threads for so few, and in float64 they stay in the cache.
_PIECE_VALUES = 1 << 15


def compare(a: Side, b: Side, *, progress: bool) -> Comparison:
    result = Comparison(a.label, b.label)
    result.only_in_a = [name for name in a.tensors if name not in b.tensors]
    result.only_in_b = [name for name in b.tensors if name not in a.tensors]
    if len(result.only_in_a) == len(a.tensors):
        raise Error(f"the models have no tensor name in common: {_example(a)}, and {_example(b)}")
    names = []
    for name in (name for name in a.tensors if name in b.tensors):
        if shapes_agree(a.shape(name), b.shape(name)):
            names.append(name)
        else:
            result.different_shapes[name] = a.shape(name), b.shape(name)
    with progress_bar("Comparing", sum(a.tensors[name].size for name in names), progress) as bar:
        for name in names:
            first, second = a.tensors[name], b.tensors[name]
            formats = first.stored_format, second.stored_format
            difference = Difference(name, a.shape(name), *formats)
            for pieces in _paired_pieces(first, second):
                _add(difference, *pieces)
                bar.update(len(pieces[0]))
            result.tensors.append(difference)
    result.tensors.sort(key=lambda it: (0, 0) if math.isnan(it.error) else (1, -it.error))
    return result


def _paired_pieces(a: SourceTensor, b: SourceTensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The same places of both tensors, whose slabs may end at different ones."""
    slabs, rest = _flat_slabs(b), torch.empty(0)
    for slab in _flat_slabs(a):
        while len(slab):
            rest = rest if len(rest) else next(slabs)
            count = min(len(slab), len(rest), _PIECE_VALUES)
            yield slab[:count].double(), rest[:count].double()
            slab, rest = slab[count:], rest[count:]


def _flat_slabs(tensor: SourceTensor) -> Iterator[Tensor]:
    for slab in tensor.slabs():
        yield (slab.dequantize() if isinstance(slab, PackedTensor) else slab).reshape(-1)


def _add(total: Difference, a: Tensor, b: Tensor) -> None:
    difference = b - a
    largest = difference.abs().max().item()
    if not math.isfinite(largest):
        total.non_finite_a += int((~a.isfinite()).sum())
        total.non_finite_b += int((~b.isfinite()).sum())
        is_finite = a.isfinite() & b.isfinite()
        is_same = (a == b) | (a.isnan() & b.isnan())
        total.non_finite_differ |= not (is_finite | is_same).all()
        a, difference = a.where(is_finite, 0), difference.where(is_finite, 0)
        largest = difference.abs().max().item()
    total.max_difference = max(total.max_difference, largest)
    total.squared_difference += difference.square().sum().item()
    total.squared_reference += a.square().sum().item()


def _example(side: Side) -> str:
    name = next(iter(side.tensors), None)
    return f"{side.label!r} has " + ("no tensors" if name is None else f"names like {name!r}")
