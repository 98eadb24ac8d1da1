"""A campaign's results as Markdown: each target beside its figures, and a row for each format."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from campaign_steps.results import Cell, Results, is_of_floats, is_quantized

SHOWN_ROWS = 1, 8, 32, 128, 512, 4096
_LARGE_BYTES = 8_000_000
_NOISE = 0.9

Figures = dict[Cell, float]


def figures(cells: Iterable[Cell], of: Callable[[Cell], float | None]) -> Figures:
    return {cell: value for cell in cells if (value := of(cell)) is not None}


def over(peer: str, cells: Iterable[Cell]) -> Figures:
    return figures(cells, lambda cell: cell.speed_over(peer))


def grouped(cells: Iterable[Cell], key: Callable[[Cell], object]) -> dict[object, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return groups


def quantized(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if is_quantized(cell.format)]


def targets_table(results: Results, avx2: Results | None) -> list[str]:
    cells, threads = results.cells, results.machine.threads
    dense = [it for it in cells if it.format not in ("f32", "sparse_int8")]
    floats = over("peak", (it for it in dense if is_of_floats(it.format)))
    integers = over("peak", (it for it in dense if not is_of_floats(it.format)))
    probes = figures(cells, _probe_scaling)
    probe = statistics.geometric_mean(probes.values()) if probes else threads
    lines = [
        ("Speed over ggml", over("ggml", quantized(cells)), 1, ".2f"),
        ("Speed over dense bf16", over("dense_bf16", quantized(cells)), 1, ".2f"),
        ("AVX2 on both sides: speed over ggml", over("ggml", avx2.cells if avx2 else []), 1, ".2f"),
        ("1 row, from 4 bits and 8 MB: share of the read limit", _read(cells), 0.9, ".0%"),
        ("From 512 rows: share of the int8 peak", integers, 0.7, ".0%"),
        ("The same, 8- and 16-bit floats: of the bf16 peak", floats, 0.8, ".0%"),
        ("No cliff: time, and time a row, against fewer rows", _steps(cells), _NOISE, ".2f"),
        (
            f"{threads} threads over one at 512 rows (the probe: {probe:.2f})",
            over("one_thread", cells),
            min(0.95 * threads, probe),
            ".2f",
        ),
    ]
    rows = [_target_row(*line) for line in lines if line[1]]
    return _table(["Case", "Target", "Cells that meet it", "Mean", "Worst", "Worst cell"], rows, 4)


def formats_table(results: Results) -> list[str]:
    rows = []
    for name, cells in grouped(results.cells, lambda cell: cell.format).items():
        by_rows = grouped(cells, lambda cell: cell.rows)
        peak = _mean(over("peak", cells), ".0%")
        rows.append(
            [
                str(name),
                *(_mean(over("ggml", by_rows[count]), ".1f") for count in SHOWN_ROWS),
                *(_mean(over("dense_bf16", by_rows[count]), ".1f") for count in (1, 32, 512)),
                _mean(over("read", (it for it in cells if it.weight_bytes >= _LARGE_BYTES)), ".0%"),
                f"{peak} of bf16" if peak and is_of_floats(str(name)) else peak,
            ]
        )
    over_ggml = [f"x ggml, {SHOWN_ROWS[0]} row", *(f"{count:,}" for count in SHOWN_ROWS[1:])]
    names = ["Format", *over_ggml, "x bf16, 1 row", "32", "512", "Of read limit", "Of peak"]
    return _table(names, rows, len(names) - 1)


def _read(cells: Iterable[Cell]) -> Figures:
    """By the bits that are stored, which in a sparse weight depend on its zeros."""
    large = (it for it in cells if it.weight_bytes >= _LARGE_BYTES)
    return over("read", (it for it in large if 8 * it.weight_bytes >= 4 * math.prod(it.shape)))


def _probe_scaling(cell: Cell) -> float | None:
    return cell.peak_on_one_thread / cell.peak if cell.peak and cell.peak_on_one_thread else None


def _steps(cells: Iterable[Cell]) -> Figures:
    """Below 1 where more rows take less time, or more time a row."""
    return {
        more: min(more.packmul / fewer.packmul, more.gop_s / fewer.gop_s)
        for fewer, more in _neighbours(cells)
    }


def _neighbours(cells: Iterable[Cell]) -> Iterator[tuple[Cell, Cell]]:
    for curve in grouped(cells, lambda cell: (cell.format, cell.shape)).values():
        yield from itertools.pairwise(sorted(curve, key=lambda cell: cell.rows))


def _target_row(case: str, found: Figures, bound: float, style: str) -> list[str]:
    worst = min(found, key=found.__getitem__)
    met = sum(value >= bound for value in found.values())
    counts = f"{met:,} of {len(found):,}"
    mean, least = _mean(found, style), f"{found[worst]:{style}}"
    return [case, f"{bound:{style}}", counts, mean, least, str(worst)]


def _mean(found: Figures, style: str) -> str:
    return f"{statistics.geometric_mean(found.values()):{style}}" if found else ""


def _table(names: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The `numbers` columns after the first are set to the right."""
    rule = ["--:" if 0 < place <= numbers else "---" for place in range(len(names))]
    return [f"| {' | '.join(row)} |" for row in (names, rule, *rows)]
