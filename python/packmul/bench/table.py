"""A benchmark's cells as a table in Markdown, which a terminal shows aligned, and as JSON."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TextIO, TypeVar

from packmul._base.text import table_line
from packmul.bench.grid import Cell
from packmul.bench.machine import Machine

JSON_VERSION = 2
_FIRST_WIDTH, _LEAST_WIDTH = 11, 6

_Row = TypeVar("_Row")
Column = Callable[[Cell], str]
CASE: dict[str, Column] = {"format": lambda it: it.format, "rows": lambda it: str(it.rows)}


@dataclasses.dataclass(frozen=True)
class Table(Generic[_Row]):
    caption: str
    columns: Mapping[str, Callable[[_Row], str]]
    cells: Iterable[_Row]

    def show(self, file: TextIO | None = None) -> list[_Row]:
        """Prints each cell as soon as it is measured."""
        shown = []

        def rows() -> Iterator[list[str]]:
            for cell in self.cells:
                shown.append(cell)
                yield [column(cell) for column in self.columns.values()]

        print(f"\n{self.caption}\n", file=file)
        for line in markdown([*self.columns], rows()):
            print(line, file=file, flush=True)
        return shown


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(it), _LEAST_WIDTH) for it in headings]
    widths[0] = max(widths[0], _FIRST_WIDTH)

    def line(cells: Sequence[str]) -> str:
        return table_line(["", *cells, ""], [0, *widths, 0], "<<", gap=" | ").strip()

    yield line(headings)
    yield line(["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    yield from map(line, rows)


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f}"


def time_of(*peers: str, unit: float = 1e-3) -> Column:
    return lambda cell: figure(it / unit) if (it := cell.seconds(*peers)) else ""


def speed_over(*peers: str, ours: str = "packmul", style: str = ".2f") -> Column:
    return lambda cell: format(it, style) if (it := cell.speed_over(*peers, ours=ours)) else ""


def to_json(machine: Machine, settings: Mapping[str, Any], results: Iterable[Any]) -> str:
    document = {
        "version": JSON_VERSION,
        "machine": dataclasses.asdict(machine),
        "settings": settings,
        "results": [_result(it) if isinstance(it, Cell) else it.to_json() for it in results],
    }
    return json.dumps(document, indent=2) + "\n"


def _result(cell: Cell) -> dict[str, Any]:
    """Each peer has a field with its timing, or with the timing of each of its ways."""
    result: dict[str, Any] = vars(cell) | cell.details | {"gb_s": cell.gb_s, "gop_s": cell.gop_s}
    del result["timings"], result["details"]
    for name, timing in cell.timings.items():
        peer, _, way = name.partition(" ")
        result.setdefault(peer, {}).update({way: vars(timing)} if way else vars(timing))
        if peer != "packmul":
            result[f"speedup_over_{peer}"] = cell.speed_over(peer)
    return result
