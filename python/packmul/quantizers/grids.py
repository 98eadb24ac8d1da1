"""The values that a weight's scales allow, for the ways of rounding that choose other codes."""

import torch
from torch import Tensor

from packmul._native import Format, Weight
from packmul.devices import cpu


def has_grids(format: Format) -> bool:
    """Codebooks round several columns at once, and other codes would fill a sparse one's zeros."""
    return bool(format.levels) and not format.is_sparse


def group_values(weight: Weight) -> int:
    return weight.columns if weight.format.has_row_scales else weight.format.group_values


def steps_and_origins(weight: Weight) -> tuple[Tensor, Tensor]:
    """For each group, whose values are `level * step + origin`."""
    if not weight.format.has_row_scales:
        return cpu.grids(weight)
    scales = cpu.to_blocks(weight.slice(0, weight.rows, 0, 0)).view(torch.float32)[:, None]
    return scales, torch.zeros_like(scales)


def with_values(weight: Weight, values: Tensor) -> Weight:
    """The same scales, with the codes that are nearest to these values."""
    if not weight.format.has_row_scales:
        return cpu.rounded_from(weight, values)
    scales = steps_and_origins(weight)[0][:, 0]
    return cpu.converted(cpu.sparsify(values, scales=scales), weight.format)
