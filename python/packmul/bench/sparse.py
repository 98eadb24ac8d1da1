"""`packmul bench --sparsity`: block-sparse int8 beside PyTorch's dense and sparse int8."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench.grid import Cell, Grid
from packmul.bench.peers import Int8Products, deprecated_kernels
from packmul.bench.table import Column, Table, speed_over, time_of
from packmul.bench.weights import Weight, random_weight

_COLUMNS: dict[str, Column] = {
    "zeros": lambda cell: f"{cell.details['sparsity']:.0%}",
    "rows": lambda cell: str(cell.rows),
    "size": lambda cell: f"{cell.details['size']:.0%}",
    "float ms": time_of("packmul"),
    "uint8 ms": time_of("uint8"),
    "dense ms": time_of("dense"),
    "float x dense": speed_over("dense"),
    "uint8 x dense": speed_over("dense", ours="uint8"),
    "fbgemm ms": time_of("fbgemm_sparse"),
    "float x fbgemm": speed_over("fbgemm_sparse"),
    "uint8 x fbgemm": speed_over("fbgemm_sparse", ours="uint8"),
    "the fastest dense": lambda cell: (cell.fastest("dense") or "").removeprefix("dense "),
}


def table(grid: Grid, sparsities: Sequence[float], block: tuple[int, int]) -> Table[Cell]:
    caption = "Weight: {} x {} in int8, with random {} x {} blocks of zeros, median time of a call"
    return Table(caption.format(*grid.shape, *block), _COLUMNS, _cells(grid, sparsities, block))


def _cells(grid: Grid, sparsities: Sequence[float], block: tuple[int, int]) -> Iterator[Cell]:
    values, inputs = random_weight(grid.shape), grid.inputs()
    whole = Weight(grid.machine, "int8", packmul.quantize(values, "int8"))
    with deprecated_kernels(), packmul.precision(grid.precision):
        dense = [Int8Products(whole, x).dense() for x in inputs]
        for sparsity in sparsities:
            pruned = packmul.sparsify(values * _random_mask(grid.shape, block, sparsity))
            weight = Weight(grid.machine, pruned.format, pruned)
            details: Any = {"sparsity": sparsity, "size": pruned.nbytes / whole.tensor.nbytes}
            for x, dense_peers in zip(inputs, dense, strict=True):
                products = Int8Products(weight, x)
                sparse = products.sparse() if block == (1, 4) else []
                yield grid.measure(weight, x, [*products.ours(), *sparse, *dense_peers], **details)


def _random_mask(shape: tuple[int, int], block: tuple[int, int], sparsity: float) -> Tensor:
    (outputs, inputs), (height, width) = shape, block
    blocks = -(-outputs // height), -(-inputs // width)
    kept = torch.rand(blocks, generator=torch.Generator().manual_seed(2)) >= sparsity
    kept[0, 0] = True  # a result of zeros could not be checked
    return kept[torch.arange(outputs) // height][:, torch.arange(inputs) // width]
