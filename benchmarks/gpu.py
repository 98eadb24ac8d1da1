"""Times q4_k on CUDA at the layer shapes of an 8B Llama and of Flux, against its targets.

The exit status is 1 if one is missed. The targets are set for an H100.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from packmul.bench import report
from packmul.bench.device import grid, hardware, table
from packmul.bench.grid import Settings
from packmul.cli import bench as arguments_of_bench

LLAMA = (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)
FLUX = (3072, 3072), (12288, 3072), (3072, 12288), (21504, 3072), (3072, 15360)
ROWS = 1, 2, 8, 16, 32, 64, 128, 256, 512, 4096

LEAST_SHARE_OF_BANDWIDTH, FROM_BYTES = 0.8, 32e6
SPEEDUPS_OVER_BF16 = {range(2, 33): 2.5, range(64, 513): 1.0, range(4096, 4097): 1.3}


def missed_targets(cell: grid.Cell) -> list[str]:
    missed = [
        f"{cell.speedup_over_dense_bf16:.2f} x bf16, not {least}"
        for rows, least in SPEEDUPS_OVER_BF16.items()
        if cell.rows in rows and cell.speedup_over_dense_bf16 < least
    ]
    if (share := cell.share_of_bandwidth) is not None:
        if cell.weight_bytes >= FROM_BYTES and share < LEAST_SHARE_OF_BANDWIDTH:
            missed.append(f"{share:.0%} of the bandwidth, not {LEAST_SHARE_OF_BANDWIDTH:.0%}")
        if (int4 := cell.low_bit_peers.get("int4")) and int4.seconds < cell.packmul.seconds:
            missed.append("behind PyTorch's int4")
    return missed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=arguments_of_bench.parse_shape, default=LLAMA + FLUX)
    add("--rows", type=arguments_of_bench.parse_rows, default=ROWS)
    add("--seconds", type=arguments_of_bench.parse_seconds, default=0.01)
    add("--device", default="cuda")
    add("--json", type=Path, help="rewritten after each shape")
    arguments = parser.parse_args(argv)

    here = hardware.survey(hardware.open_device(arguments.device), arguments.seconds)
    print(*table.describe(here), sep="\n")
    results, misses = [], []
    for shape in arguments.shapes:
        name = "{} x {}".format(*shape)
        print("", name, table.column_names(is_cuda=True), sep="\n")
        settings = Settings(["q4_k"], arguments.rows, shape, "fast", arguments.seconds)
        for cell in grid.measure(here, settings, with_operators=False):
            print(table.table_row(cell))
            results.append({"shape": shape, **dataclasses.asdict(cell)})
            if missed := missed_targets(cell):
                misses.append(f"MISSED {name}, {cell.rows} rows: {'; '.join(missed)}")
        if arguments.json:
            machine = dataclasses.asdict(here)
            document = {"version": report.JSON_VERSION, "machine": machine, "results": results}
            report.write_whole(arguments.json, json.dumps(document))
    print("", *misses, f"{len(misses)} of {len(results)} cells miss a target", sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
