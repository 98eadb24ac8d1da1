"""Single calls on Gaussian data."""

import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Iterator

from packmul.bench import device, diffusers_peer
from packmul.bench.grid import Cell, Grid
from packmul.bench.weights import Weight, exact_tolerance, gaussian
from target_sections.section import DTYPES, case

_SMALL_SHAPE = 64, 256
_TWO_DTYPES = "float32", "bfloat16"


def exact(grid: Grid, options: Namespace) -> Iterator[Cell]:
    """Beside `fast` at one row, and beside PyTorch's dense linear in the same dtype at many."""
    peers = {name: grid.dense(dtype) for name, dtype in DTYPES.items()}
    for weight in map(grid.packed, options.formats):
        for name, dtype in DTYPES.items():
            x = gaussian(1, grid.shape[1]).to(dtype)
            modes = [weight.packed_product(x, "exact"), weight.packed_product(x, "fast", "fast")]
            yield case(grid.measure(weight, x, modes), f"`exact`, {name}", "fast", 2.5, "`fast`")
            x = gaussian(512, grid.shape[1]).to(dtype)
            dense = peers[name].product(f"dense_{name}", x, tolerance=exact_tolerance(dtype))
            cell = grid.measure(weight, x, [weight.packed_product(x, "exact"), dense])
            yield case(cell, f"`exact`, {name}", dense.name, 1)


def small_weight(grid: Grid, options: Namespace) -> Iterator[Cell]:
    """Both weights stay in the cache, so this is mostly the fixed cost of a call."""
    grid = dataclasses.replace(grid, shape=_SMALL_SHAPE)
    for format, name in itertools.product(options.formats, _TWO_DTYPES):
        weight, dense = grid.packed(format), grid.dense(DTYPES[name])
        weight.rotates = dense.rotates = False
        x = gaussian(1, grid.shape[1]).to(DTYPES[name])
        cell = grid.measure(
            weight, x, [weight.packed_product(x), dense.product(f"dense_{name}", x)]
        )
        yield case(cell, "A {} x {} weight, {}".format(*grid.shape, name), f"dense_{name}", 4)


def input_scale(grid: Grid, options: Namespace) -> Iterator[Cell]:
    """Both sides round the same activations."""
    scale = gaussian(1, grid.shape[1], seed=3)[0].exp()
    for plain in map(grid.packed, options.formats):
        scaled = Weight(grid.machine, plain.format, plain.tensor.with_input_scale(scale))
        for x in grid.inputs():
            both = [scaled.packed_product(x * scale), plain.packed_product(x, name="none")]
            yield case(grid.measure(plain, x, both), "An input scale", "none", 1.03)


def operators(grid: Grid, options: Namespace) -> Iterator[Cell]:
    """The path in plain PyTorch operators, which any device can take, on CPU tensors."""
    for weight in map(grid.packed, filter(diffusers_peer.has_format, options.formats)):
        for name, rows in itertools.product(_TWO_DTYPES, (1, 512)):
            x = gaussian(rows, grid.shape[1]).to(DTYPES[name])
            ours = device.plain_product(weight, x, "packmul")
            cell = grid.measure(weight, x, [ours, *diffusers_peer.contenders(weight, x)])
            yield case(cell, f"`torch` back end, {name}", "diffusers", 1)
