"""Stochastic rounding: up or down with the odds that make each value right on average."""

import zlib

import torch
from torch import Tensor

from packmul._base.tensors import FLOAT_FORMATS
from packmul._native import Format, Weight
from packmul._storage.families import family_of
from packmul._storage.storage import Storage
from packmul.devices import cpu
from packmul.quantizers import grids
from packmul.tensor import PackedTensor

_VALUES_AT_ONCE = 1 << 20
_FLOAT_TYPES = {format: dtype for dtype, format in FLOAT_FORMATS.items()}


def can_redraw(format: Format) -> bool:
    return format.name in _FLOAT_TYPES or grids.has_grids(format)


def redrawn(packed: PackedTensor, values: Tensor) -> PackedTensor:
    """What `quantize` made of these values, with the same scales and stochastic codes."""
    storage = packed._storage
    matrix = values.to("cpu", torch.float32).reshape(storage.rows, storage.columns)
    if storage.input_scale is not None:
        matrix = matrix * storage.input_scale.cpu()
    weight = redrawn_weight(storage.readable("quantize"), matrix)
    stored = Storage.of_weight(weight, storage.additions, packed.device)
    return PackedTensor._wrap(stored, packed._geometry, packed.dtype)


def redrawn_weight(weight: Weight, matrix: Tensor) -> Weight:
    # The same values always get the same codes, and other values other odds.
    seed = zlib.crc32(matrix[0].numpy().tobytes())
    generator = torch.Generator("cpu").manual_seed(seed)
    height = max(1, _VALUES_AT_ONCE // weight.columns)
    if (dtype := _FLOAT_TYPES.get(weight.format.name)) is not None:
        floats = [_drawn_floats(rows, dtype, generator) for rows in matrix.split(height)]
        return cpu.quantize(torch.cat(floats), weight.format)
    levels = torch.tensor(sorted(set(weight.format.levels)), dtype=torch.float32, device="cpu")
    family = family_of(weight.format)
    groups = torch.arange(weight.columns, device="cpu") // family.group
    drawn = matrix / weight.scale
    parts = (it.split(height) for it in (drawn, *family.grids(weight)))
    for rows, steps, origins in zip(*parts, strict=True):
        step, origin = steps[:, groups], origins[:, groups]
        wanted = ((rows - origin) / step).nan_to_num_(0, 0, 0)
        upper = torch.bucketize(wanted, levels).clamp_(1, len(levels) - 1)
        level = _drawn(wanted, levels[upper - 1], levels[upper], generator)
        torch.addcmul(origin, level, step, out=rows)
    return family.with_values(weight, drawn)


def _drawn_floats(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    nearest = values.to(dtype)
    limit = torch.finfo(dtype).max
    other = nearest.nextafter(torch.where(values > nearest, limit, -limit).to(dtype))
    return _drawn(values, nearest.float(), other.float(), generator)


def _drawn(values: Tensor, first: Tensor, second: Tensor, generator: torch.Generator) -> Tensor:
    odds = (values - first) / (second - first)
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(draws < odds, second, first)
