"""What fine-tuning needs: gradients through a frozen weight, and adapters beside it."""

import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Iterator

import torch
from torch.nn import functional

import packmul
from packmul.bench.grid import Cell, Grid
from packmul.bench.timing import Contender
from packmul.bench.weights import FAST_TOLERANCE, Weight, gaussian, pack_like, random_weight
from target_sections.section import DTYPES, case

_ROWS = 512
_TWO_DTYPES = "float32", "bfloat16"
_ADAPTERS, _RANK, _ADAPTED_SIZE = 4, 16, 3072


def backward(grid: Grid, options: Namespace) -> Iterator[Cell]:
    x = gaussian(_ROWS, grid.shape[1])
    peers = [
        _backward(f"dense_{it}", grid.dense(DTYPES[it]), x.to(DTYPES[it])) for it in _TWO_DTYPES
    ]
    for format in options.formats:
        # The transposed product would see repeated rows as inputs whose errors add up.
        weight = grid.drawn(format, pack_like(random_weight(grid.shape), format))
        ours = [_backward(it, weight, x.to(DTYPES[it])) for it in _TWO_DTYPES]
        cell = grid.measure(weight, x, [*ours, *peers])
        yield case(cell, "Input gradient, float32", "dense_float32", None, ours="float32")
        for name in _TWO_DTYPES:
            yield case(cell, f"Input gradient, {name}", "dense_bfloat16", 1.2, ours=name)


def adapters(grid: Grid, options: Namespace) -> Iterator[Cell]:
    grid = dataclasses.replace(grid, shape=tuple(min(it, _ADAPTED_SIZE) for it in grid.shape))
    for base in map(grid.packed, options.formats):
        adapted = Weight(grid.machine, base.format, _with_adapters(base.tensor))
        base.rotates = adapted.rotates = False
        for name, rows in itertools.product(_TWO_DTYPES, (1, _ROWS)):
            x = gaussian(rows, grid.shape[1]).to(DTYPES[name])
            both = [adapted.packed_product(x), base.packed_product(x, name="none")]
            most = 1.15 if rows == _ROWS else None
            yield case(grid.measure(base, x, both), f"{_ADAPTERS} adapters, {name}", "none", most)


def _backward(name: str, weight: Weight, x: torch.Tensor) -> Contender:
    x, (tensor,) = x.clone().requires_grad_(), weight.clones(x.dtype, 1)
    gradient = gaussian(len(x), len(tensor), seed=2).to(x.dtype)
    y = functional.linear(x, tensor)
    return Contender(
        name,
        lambda: torch.autograd.grad(y, x, gradient, retain_graph=True)[0],
        gradient.double() @ weight.values[weight.order],
        FAST_TOLERANCE,
    )


def _with_adapters(base: packmul.PackedTensor) -> packmul.PackedTensor:
    """Together they are as large as the weight, so that the check of the result sees them."""
    weight = base.scaled(1)
    for index in range(_ADAPTERS):
        down = gaussian(_RANK, base.shape[1], seed=10 + index) * 0.05
        up = gaussian(base.shape[0], _RANK, seed=20 + index) * 0.05
        weight.add_adapter(f"adapter {index}", down, up)
    return weight
