"""A campaign's results as Markdown: an overview, and a row for each format."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from packmul.bench.grid import Cell
from packmul.bench.machine import Machine
from packmul.bench.table import markdown

MANY_ROWS = 512
SHOWN_ROWS = 1, 8, 32, 128, 512, 4096
_LARGE_BYTES = 8_000_000

Figures = dict[Cell, float]


def is_quantized(format: str) -> bool:
    return format not in ("f16", "bf16", "f32")


def is_of_floats(format: str) -> bool:
    """Of 8 bits or more."""
    return not is_quantized(format) or "fp8" in format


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


def overview(machine: Machine, cells: list[Cell], avx2: list[Cell]) -> list[str]:
    dense = [it for it in cells if it.format not in ("f32", "sparse_int8")]
    floats = over("peak", (it for it in dense if is_of_floats(it.format)))
    integers = over("peak", (it for it in dense if not is_of_floats(it.format)))
    probes = figures(cells, lambda it: it.speed_over("peak_on_one_thread", ours="peak"))
    probe = f" (bare multiplications: {_mean(probes, '.2f')})" if probes else ""
    peers = {
        "Speed over ggml": over("ggml", quantized(cells)),
        "Speed over dense bf16": over("dense_bf16", quantized(cells)),
        "Speed over ggml, with AVX2 on both sides": over("ggml", avx2),
    }
    shares = {
        "Share of the read limit at 1 row, from 4 bits and 8 MB": _read(cells),
        "Share of the int8 peak, from 512 rows": integers,
        "Share of the bf16 peak, for 8- and 16-bit floats": floats,
    }
    scaling = {
        "Step to the next larger batch": _steps(cells),
        f"{machine.threads} threads over one, at 512 rows{probe}": over("one_thread", cells),
    }
    rows = []
    for case, found in (peers | shares | scaling).items():
        if found:
            style, worst = ".0%" if case in shares else ".2f", min(found, key=found.__getitem__)
            ahead = f"{sum(it >= 1 for it in found.values()):,}" if case in peers else ""
            mean, least = _mean(found, style), f"{found[worst]:{style}}"
            rows.append([case, f"{len(found):,}", ahead, mean, least, str(worst)])
    return list(markdown(["Case", "Cells", "Ahead in", "Mean", "Worst", "Worst cell"], rows))


def formats_table(results: list[Cell]) -> list[str]:
    rows = []
    for name, cells in grouped(results, lambda cell: cell.format).items():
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
    return list(markdown(names, rows))


def _read(cells: Iterable[Cell]) -> Figures:
    """By the bits that are stored, which in a sparse weight depend on its zeros."""
    large = (it for it in cells if it.weight_bytes >= _LARGE_BYTES)
    return over("read", (it for it in large if 8 * it.weight_bytes >= 4 * math.prod(it.shape)))


def _steps(cells: Iterable[Cell]) -> Figures:
    """Below 1 where more rows take less time, or more time a row."""
    return {
        more: min(fewer.gb_s / more.gb_s, more.gop_s / fewer.gop_s)
        for fewer, more in _neighbours(cells)
    }


def _neighbours(cells: Iterable[Cell]) -> Iterator[tuple[Cell, Cell]]:
    for curve in grouped(cells, lambda cell: (cell.format, cell.shape)).values():
        yield from itertools.pairwise(sorted(curve, key=lambda cell: cell.rows))


def _mean(found: Figures, style: str) -> str:
    return f"{statistics.geometric_mean(found.values()):{style}}" if found else ""
