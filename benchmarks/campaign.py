"""Times every format at every row count on real layer shapes, and redraws the docs' figures.

python benchmarks/campaign.py measure all.json
python benchmarks/campaign.py measure some.json --formats q4_k --shapes 4096x4096
python benchmarks/campaign.py draw all.json --avx2 avx2.json --docs docs
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from campaign_steps import summary
from campaign_steps.measure import Settings, ShapeRun
from campaign_steps.results import Results

import packmul
from packmul.bench import ggml, machine, report
from packmul.cli import bench as options

_ROWS = "1,2,4,8,16,32,64,128,512,4096"
_SHAPES = "576x1536 768x3072 4096x4096 4096x14336 14336x4096 3072x12288 128256x2048"
_START, _END = "<!-- campaign.py writes from here -->", "<!-- to here -->"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        arguments.handler(arguments)
    except (packmul.Error, OSError) as error:
        print(f"campaign.py: error: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(arguments.threads)
    here = machine.survey()
    print(*report.describe(here), sep="\n", flush=True)
    results = Results(here, [])
    with_ggml, with_dense = not here.ggml_missing, not arguments.ggml_only
    settings = Settings(
        sorted(arguments.rows), arguments.seconds, arguments.patience, with_ggml, with_dense
    )
    for shape in arguments.shapes:
        run = ShapeRun(shape, settings)
        for name in options.choose_formats(arguments.formats, shape[1]):
            is_block_format = ggml.has_format(name) and packmul.format_info(name).block_values > 1
            if arguments.ggml_only and not is_block_format:
                continue
            cells = list(run.measure(name))
            rates = " ".join(f"{cell.gop_s:5.0f}" for cell in cells)
            print(f"{shape[0]} x {shape[1]} {name:12} Gop/s: {rates}", flush=True)
            results.cells += cells
            results.save(arguments.results)
    print("", *summary.targets_table(results, None), sep="\n")


def _draw(arguments: argparse.Namespace) -> None:
    from campaign_steps import chart

    results = Results.load(arguments.results)
    avx2 = Results.load(arguments.avx2) if arguments.avx2 else None
    page = arguments.docs / "performance.md"
    before, start, rest = page.read_text("utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise packmul.Error(f"{page} lacks the marks {_START} and {_END}")
    processor, *_, limits, versions, _ = report.describe(results.machine)
    parts = [
        [start],
        [f"- {line}" for line in (processor, limits, versions)],
        summary.targets_table(results, avx2),
        ["![Rates and speed over ggml, by rows](speed.svg)"],
        summary.formats_table(results),
        [end],
    ]
    report.write_whole(arguments.docs / "speed.svg", chart.draw(results))
    report.write_whole(page, before + "\n\n".join("\n".join(part) for part in parts) + after)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    measure = commands.add_parser("measure", help="time the cells, and write them to a file")
    measure.set_defaults(handler=_measure)
    add = measure.add_argument
    add("results", type=Path)
    add("--formats", nargs="+", metavar="NAME", help="default: all")
    shapes = [options.parse_shape(text) for text in _SHAPES.split()]
    add("--shapes", nargs="+", type=options.parse_shape, default=shapes, metavar="NxK")
    add("--rows", type=options.parse_rows, default=_ROWS, metavar="M,...")
    add("--threads", type=options.parse_threads, default=2)
    add("--seconds", type=options.parse_seconds, default=0.012, help="for each contender and cell")
    add("--patience", type=options.parse_seconds, default=0.1, help="a longer call is timed once")
    add("--ggml-only", action="store_true", help="only its quantized formats, and no dense peer")

    draw = commands.add_parser("draw", help="rewrite the tables and the chart of performance.md")
    draw.set_defaults(handler=_draw)
    draw.add_argument("results", type=Path)
    draw.add_argument("--avx2", type=Path, help="results with AVX2 forced on both sides")
    draw.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    return parser.parse_args(argv)


if __name__ == "__main__":
    sys.exit(main())
