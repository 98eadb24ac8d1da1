"""Times every format at every row count on real layer shapes, and redraws the docs' figures.

python benchmarks/campaign.py measure all.json
python benchmarks/campaign.py measure some.json --formats q4_k --shapes 4096x4096
python benchmarks/campaign.py draw all.json --avx2 avx2.json --docs docs
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import script
from campaign_steps import measure, summary

import packmul
from packmul.bench import ggml
from packmul.bench.grid import Cell, Grid
from packmul.bench.machine import Machine
from packmul.bench.table import JSON_VERSION, to_json
from packmul.bench.timing import Timing
from packmul.cli import options

_ROWS = "1,2,4,8,16,32,64,128,512,4096"
_SHAPES = "576x1536 768x3072 4096x4096 4096x14336 14336x4096 3072x12288 128256x2048"
_START, _END = "<!-- campaign.py writes from here -->", "<!-- to here -->"
_SLOW_DENSE_SECONDS = 0.05


def main(argv: Sequence[str] | None = None) -> int:
    return script.run(_parser(), argv, lambda arguments: arguments.handler(arguments))


def load(path: Path) -> tuple[Machine, list[Cell]]:
    def cell(result: dict) -> Cell:
        timings = {}
        for peer, found in result.items():
            if isinstance(found, dict):
                ways = {"": found} if "seconds" in found else found
                timings |= {f"{peer} {way}".strip(): Timing(**it) for way, it in ways.items()}
        sizes = result["rows"], result["weight_bytes"], result["copies"]
        return Cell(result["format"], tuple(result["shape"]), *sizes, timings)

    try:
        stored = json.loads(path.read_text())
        if stored["version"] != JSON_VERSION:
            raise ValueError(f"its version is {stored['version']}, not {JSON_VERSION}")
        return Machine(**stored["machine"]), list(map(cell, stored["results"]))
    except (KeyError, TypeError, ValueError) as error:
        raise packmul.Error(f"{path} holds no results of a campaign: {error}") from error


def _measure(arguments: argparse.Namespace) -> None:
    options.check_writable(arguments.results)
    machine, cells = script.start(arguments), []
    print(ggml.describe(machine.backend), flush=True)
    settings = {
        "rows": arguments.rows,
        "seconds": arguments.seconds,
        "patience": arguments.patience,
    }
    for shape in arguments.shapes:
        grid = Grid(machine, shape, **settings, slow_dense_seconds=_SLOW_DENSE_SECONDS)
        formats = options.choose_formats(arguments.formats, shape[1])
        if arguments.ggml_only:
            formats = [it for it in formats if ggml.has_format(it) and summary.is_quantized(it)]
        try:
            for curve in measure.curves(grid, formats, with_dense=not arguments.ggml_only):
                rates = " ".join(f"{cell.gop_s:5.0f}" for cell in curve)
                print(f"{shape[0]} x {shape[1]} {curve[0].format:12} Gop/s: {rates}", flush=True)
                cells += curve
        finally:
            options.write_whole(arguments.results, to_json(machine, settings, cells))
    print("", *summary.overview(machine, cells, []), sep="\n")


def _draw(arguments: argparse.Namespace) -> None:
    from campaign_steps import chart

    machine, cells = load(arguments.results)
    avx2 = load(arguments.avx2)[1] if arguments.avx2 else []
    page = arguments.docs / "performance.md"
    before, start, rest = page.read_text("utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise packmul.Error(f"{page} lacks the marks {_START} and {_END}")
    parts = [
        [start],
        dataclasses.replace(machine, backend_reason="").describe(),
        summary.overview(machine, cells, avx2),
        ["![Rates and speed over ggml, by rows](speed.svg)"],
        summary.formats_table(cells),
        [end],
    ]
    options.write_whole(arguments.docs / "speed.svg", chart.draw(machine, cells))
    options.write_whole(page, before + "\n\n".join("\n".join(part) for part in parts) + after)


def _parser() -> argparse.ArgumentParser:
    parser = script.parser(__doc__)
    commands = parser.add_subparsers(required=True)

    timing = commands.add_parser("measure", help="time the cells, and write them to a file")
    timing.set_defaults(handler=_measure)
    add = timing.add_argument
    add("results", type=Path)
    add("--formats", nargs="+", metavar="NAME", help="default: all")
    shapes = [options.shape(text) for text in _SHAPES.split()]
    add("--shapes", nargs="+", type=options.shape, default=shapes, metavar="NxK")
    add("--rows", type=options.rows, default=_ROWS, metavar="M,...")
    script.add_timing(timing, seconds=0.012, threads=2)
    add("--patience", type=options.seconds, default=0.025, help="a longer call is timed once")
    add("--ggml-only", action="store_true", help="only its quantized formats, and no dense peer")

    draw = commands.add_parser("draw", help="rewrite the tables and the chart of performance.md")
    draw.set_defaults(handler=_draw)
    draw.add_argument("results", type=Path)
    draw.add_argument("--avx2", type=Path, help="results with AVX2 forced on both sides")
    draw.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    return parser


if __name__ == "__main__":
    sys.exit(main())
