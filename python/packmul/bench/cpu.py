"""`packmul bench`: each format beside dense bf16, ggml, int4's own peers and the read limit."""

import contextlib
import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import packmul
from packmul import _native
from packmul.bench import ggml, memory, peers
from packmul.bench.grid import Cell, Grid
from packmul.bench.table import CASE, Table, figure, speed_over, time_of
from packmul.bench.timing import Contender, apart_from_other_threads
from packmul.bench.weights import FEW_ROWS, Weight, exact_tolerance

_PEERS = "ggml", "int4_peers"


def table(grid: Grid, formats: Sequence[str]) -> Table[Cell]:
    def rate(cell: Cell) -> str:
        in_cache = cell.copies * cell.weight_bytes < 2 * grid.machine.last_level_cache_bytes
        return figure(cell.gb_s) + " (in the cache)" * in_cache if cell.rows <= FEW_ROWS else ""

    columns = CASE | {
        "ms": time_of("packmul"),
        "GB/s": rate,
        "of read": speed_over("read", style=".0%"),
        "Gop/s": lambda cell: figure(cell.gop_s),
        "bf16 ms": time_of("dense_bf16"),
        "x bf16": speed_over("dense_bf16"),
        "peer ms": time_of(*_PEERS),
        "x peer": speed_over(*_PEERS),
        "the fastest peer": lambda cell: (cell.fastest(*_PEERS) or "").removeprefix("int4_peers "),
    }
    lines = [ggml.describe(grid.machine.backend)]
    if any(name.startswith("int4") for name in formats) and not peers.has_onnxruntime():
        lines.append("onnxruntime: not measured. To add it: pip install onnx onnxruntime")
    case = "Weight: {} x {}, {} precision, median time of a call"
    lines.append(case.format(*grid.shape, grid.precision))
    return Table("\n".join(lines), columns, _cells(grid, formats))


def _cells(grid: Grid, formats: Sequence[str]) -> Iterator[Cell]:
    dense, inputs = grid.dense(), grid.inputs()
    for weight in map(grid.packed, formats):
        for x in inputs:
            contenders = [
                weight.packed_product(x, grid.precision),
                *(readers(weight) if len(x) == 1 else ()),
                *ggml_peers(weight, x),
                *peers.int4_products(weight, x),
                dense.product(
                    "dense_bf16", x.bfloat16(), tolerance=exact_tolerance(torch.bfloat16)
                ),
            ]
            yield grid.measure(weight, x, contenders)


def native_copies(weight: Weight) -> tuple[list[_native.Weight], Iterator[_native.Weight]]:
    """The weight's copies for loops in C++, and their one rotation."""

    def make() -> tuple[list[_native.Weight], Iterator[_native.Weight]]:
        info, shape = packmul.format_info(weight.format), weight.tensor.shape
        tiles = memory.on_huge_pages(weight.tensor._tiles, weight.copies(1))
        copies = [_native.Weight.from_tiles(it.numpy(), info, *shape) for it in tiles]
        return copies, itertools.cycle(copies)

    return weight.kept("native", make)


def readers(weight: Weight, products: int = 1) -> list[Contender]:
    """The physical limit: each only reads the tiles, in its own order."""
    (first, *_), rotation = native_copies(weight)
    checksum = torch.tensor(int(np.bitwise_xor.reduce(first.tiles().view(np.uint32))))
    threads = torch.get_num_threads()

    def read(pattern: int) -> int:
        return _native.read_each([*itertools.islice(rotation, products)], pattern, threads)

    return [
        Contender(f"read {it}", functools.partial(read, it), checksum, 0, products=products)
        for it in range(_native.read_patterns)
    ]


def ggml_peers(
    weight: Weight,
    x: Tensor,
    products: int = 1,
    y: Tensor | None = None,
    without: Container[str] = (),
) -> Iterator[Contender]:
    """One for each buffer type that ggml can multiply this weight from. Each writes into `y`."""
    if not ggml.has_format(weight.format):
        return
    shared, threads = ggml.shares_threads_with_torch(), torch.get_num_threads()
    context = contextlib.nullcontext if shared else apart_from_other_threads
    # A graph holds `products` copies, and the fewest rows, which come first, have the most.
    count = math.ceil(weight.copies(1) / products) * products
    output = None if y is None else y.numpy()
    for weights in weight.kept("ggml", lambda: _ggml_weights(weight, count)):
        if (name := f"ggml {weights.path}") not in without:
            linear = ggml.Linear(weights, x.numpy(), threads, len(x) <= FEW_ROWS, products, output)
            yield weight.contender(name, linear, x, context=context, products=products)


def _ggml_weights(weight: Weight, copies: int) -> list[ggml.Weights]:
    blocks, format, shape = weight.blocks.numpy(), weight.format, tuple(weight.tensor.shape)
    return [ggml.Weights(blocks, format, shape, it, copies) for it in ggml.paths(format, shape)]
