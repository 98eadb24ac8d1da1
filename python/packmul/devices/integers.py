"""`uint8_linear` in PyTorch operators, with exact sums and the CPU's order of operations."""

from ctypes import c_float
from math import prod

import torch
from torch import Tensor

from packmul._native import layouts
from packmul.devices.engine import Engine
from packmul.devices.slabs import slabs
from packmul.devices.weight import DeviceWeight

# float32 holds any sum of this many products of bytes. Even bfloat16 holds the bytes themselves.
_EXACT_COLUMNS = 512


def uint8_linear(
    engine: Engine,
    x: Tensor,
    weight: DeviceWeight,
    bias: Tensor | None,
    input_scale: float,
    input_zero_point: int,
    output_scale: float | None,
    output_zero_point: int,
    relu: bool,
) -> Tensor:
    scales = _row_scales(weight)
    inputs = x.reshape(prod(x.shape[:-1]), weight.columns).float() - input_zero_point
    sums = _sums(engine, inputs, weight, scales).float().view(*x.shape[:-1], weight.rows)
    units = scales * weight.scale * input_scale
    bias = torch.zeros_like(units) if bias is None else bias.detach().float()
    if output_scale is None:
        y = sums * units + bias
        return y.relu_() if relu else y
    # A tensor, since a GPU would multiply by the reciprocal of a number.
    step = units.new_full((), c_float(output_scale).value)
    offsets = bias / units
    # With a unit of zero, or nearly so, the bias is all that counts.
    levels = torch.where(offsets.isfinite(), (sums + offsets) * (units / step), bias / step)
    codes = levels.round_() + output_zero_point
    return codes.clamp_(output_zero_point if relu else 0, 255).to(torch.uint8)


def _sums(engine: Engine, inputs: Tensor, weight: DeviceWeight, scales: Tensor) -> Tensor:
    sums = inputs.new_zeros(len(inputs), weight.rows, dtype=torch.int64)
    if sums.numel() == 0 or weight.columns == 0:
        return sums
    for rows, slab in slabs(engine, weight._replace(scale=1.0), torch.float32):
        codes = slab.div_(scales[rows, None]).nan_to_num_(0, 0, 0).round_()
        for first in range(0, weight.columns, _EXACT_COLUMNS):
            columns = slice(first, first + _EXACT_COLUMNS)
            sums[:, rows].add_(torch.mm(inputs[:, columns], codes[:, columns].t()).long())
    return sums


def _row_scales(weight: DeviceWeight) -> Tensor:
    """Each tile starts with those of its rows."""
    tile_count = -(-weight.stored_rows // layouts.tile_rows)
    stride = layouts.tile_bytes(weight.format, weight.stored_columns)
    tiles = weight.tiles[: tile_count * stride].view(tile_count, stride)
    heads = tiles.narrow(1, layouts.row_scales_at, layouts.tile_rows * torch.float32.itemsize)
    scales = heads.clone(memory_format=torch.contiguous_format).view(-1).view(torch.float32)
    return scales[weight.first_row : weight.first_row + weight.rows]
