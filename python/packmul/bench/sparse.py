"""Measures block-sparse int8 beside PyTorch's dense and sparse int8."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import packmul
from packmul._base.text import table_line
from packmul.bench.contenders import (
    FEW_ROWS,
    Precision,
    gaussian,
    packed_rotation,
    random_weight,
)
from packmul.bench.int8_peers import Int8Peers, Problem, deprecated_kernels
from packmul.bench.report import figure
from packmul.bench.timing import Contender, Timing, race

# A dense peer this many times slower than the best runs only in its first race of a row count.
_HOPELESS = 3
_WIDTHS = {
    "zeros": 5, "rows": 5, "size": 5, "float ms": 9, "uint8 ms": 9, "dense ms": 9, "x dense": 13,
    "fbgemm ms": 10, "x fbgemm": 13, "fastest dense": 15,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Settings:
    sparsities: Sequence[float]
    block: tuple[int, int]
    rows: Sequence[int]
    shape: tuple[int, int]
    precision: Precision
    seconds: float


@dataclasses.dataclass(frozen=True)
class Cell:
    sparsity: float
    rows: int
    format: str
    size: float
    """As a share of dense int8's."""
    floats: Timing
    codes: Timing
    dense: dict[str, Timing]
    fbgemm_sparse: Timing | None


def measure(settings: Settings) -> Iterator[Cell]:
    values, rotate = random_weight(settings.shape), min(settings.rows) <= FEW_ROWS
    whole = packmul.quantize(values, "int8")
    inputs = {rows: gaussian(rows, settings.shape[1]) for rows in settings.rows}
    with deprecated_kernels(), packmul.precision(settings.precision):
        dense_peers = Int8Peers(*packmul.int8_codes(whole), rotate)
        dense = {n: dense_peers.dense(Problem.of(x, whole.dequantize())) for n, x in inputs.items()}
        for sparsity in settings.sparsities:
            weight = packmul.sparsify(values * _random_mask(settings, sparsity))
            copies = packed_rotation(weight, rotate)
            peers = Int8Peers(*packmul.int8_codes(weight), rotate)
            for rows, x in inputs.items():
                problem = Problem.of(x, weight.dequantize())
                ours = _contenders(problem, copies.for_rows(rows))
                sparse = peers.sparse(problem) if settings.block == (1, 4) else []
                timings = race([*ours, *sparse, *dense[rows]], settings.seconds)
                floats, codes = (timings.pop(it.name) for it in ours)
                theirs = timings.pop(sparse[0].name) if sparse else None
                best = min((it.seconds for it in timings.values()), default=0)
                dense[rows] = [
                    it for it in dense[rows] if timings[it.name].seconds < _HOPELESS * best
                ]
                size = weight.nbytes / whole.nbytes
                yield Cell(sparsity, rows, weight.format, size, floats, codes, timings, theirs)


def heading(settings: Settings) -> str:
    (outputs, inputs), (height, width) = settings.shape, settings.block
    return (
        f"Weight: {outputs} x {inputs} in int8, with random {height} x {width} blocks of zeros. "
        "Median time of a call; ratios are for float / uint8.\n\n"
        + table_line([*_WIDTHS], _WIDTHS.values())
    )


def table_row(cell: Cell) -> str:
    def beside(peer: Timing | None) -> list[str]:
        if peer is None:
            return ["", ""]
        ratios = (f"{peer.seconds / ours.seconds:.2f}" for ours in (cell.floats, cell.codes))
        return [figure(peer.seconds * 1e3), " / ".join(ratios)]

    best = min(cell.dense, key=lambda name: cell.dense[name].seconds, default="")
    entries = [f"{cell.sparsity:.0%}", str(cell.rows), f"{cell.size:.0%}"]
    entries += [figure(ours.seconds * 1e3) for ours in (cell.floats, cell.codes)]
    entries += [*beside(cell.dense.get(best)), *beside(cell.fbgemm_sparse), best]
    return table_line(entries, _WIDTHS.values())


def _random_mask(settings: Settings, sparsity: float) -> Tensor:
    (outputs, inputs), (height, width) = settings.shape, settings.block
    blocks = -(-outputs // height), -(-inputs // width)
    kept = torch.rand(blocks, generator=torch.Generator().manual_seed(2)) >= sparsity
    kept[0, 0] = True  # a result of zeros could not be checked
    return kept[torch.arange(outputs) // height][:, torch.arange(inputs) // width]


def _contenders(problem: Problem, weights: Iterator[Tensor]) -> list[Contender]:
    linear, uint8_linear = functional.linear, packmul.uint8_linear

    def with_codes() -> Tensor:
        return uint8_linear(
            problem.codes,
            next(weights),
            input_scale=problem.scale,
            input_zero_point=problem.zero_point,
            output_scale=problem.output_scale,
            output_zero_point=problem.output_zero_point,
        )

    return [
        problem.giving_floats("packmul float", lambda: linear(problem.floats, next(weights))),
        problem.giving_codes("packmul uint8", with_codes),
    ]
