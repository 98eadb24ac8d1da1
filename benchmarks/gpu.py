"""Times q4_k on CUDA at the layer shapes of an 8B Llama and of Flux, against its targets.

The exit status is 1 if one is missed. The targets are set for an H100.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import script

from packmul.bench import device
from packmul.bench.grid import Cell, Grid
from packmul.bench.table import to_json
from packmul.cli import options

LLAMA = (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)
FLUX = (3072, 3072), (12288, 3072), (3072, 12288), (21504, 3072), (3072, 15360)
ROWS = 1, 2, 8, 16, 32, 64, 128, 256, 512, 4096

LEAST_SHARE_OF_BANDWIDTH, FROM_BYTES = 0.8, 32e6
SPEEDUPS_OVER_BF16 = {range(2, 33): 2.5, range(64, 513): 1.0, range(4096, 4097): 1.3}


def missed_targets(cell: Cell, bandwidth: float) -> list[str]:
    speed, share = cell.speed_over("dense_bf16"), cell.gb_s / bandwidth
    missed = [
        f"{speed:.2f} x bf16, not {least}"
        for rows, least in SPEEDUPS_OVER_BF16.items()
        if cell.rows in rows and speed < least
    ]
    if cell.rows == 1:
        if cell.weight_bytes >= FROM_BYTES and share < LEAST_SHARE_OF_BANDWIDTH:
            missed.append(f"{share:.0%} of the bandwidth, not {LEAST_SHARE_OF_BANDWIDTH:.0%}")
        if (cell.speed_over("pytorch int4") or 1) < 1:
            missed.append("behind PyTorch's int4")
    return missed


def measure(arguments: argparse.Namespace) -> int:
    machine, cells = script.start(arguments, arguments.device), []
    settings = {"rows": arguments.rows, "seconds": arguments.seconds}
    for shape in arguments.shapes:
        grid = Grid(machine, shape, **settings)
        cells += device.table(grid, ["q4_k"], with_operators=False).show()
        if arguments.json:
            options.write_whole(arguments.json, to_json(machine, settings, cells))
    misses = [
        f"MISSED {cell}: {'; '.join(missed)}"
        for cell in cells
        if (missed := missed_targets(cell, machine.gb_s))
    ]
    print("", *misses, f"{len(misses)} of {len(cells)} cells miss a target", sep="\n")
    return int(bool(misses))


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", type=options.shape, default=LLAMA + FLUX)
    parser.add_argument("--rows", type=options.rows, default=ROWS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path, help="rewritten after each shape")
    script.add_timing(parser, seconds=0.01)
    return script.run(parser, argv, measure)


if __name__ == "__main__":
    sys.exit(main())
