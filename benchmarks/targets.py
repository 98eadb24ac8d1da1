"""Times the cases that campaign.py does not, and names those that miss their targets.

python benchmarks/targets.py                        everything
python benchmarks/targets.py small exact --formats q4_k,q8_0
"""

import argparse
import itertools
import sys
from collections.abc import Sequence

import script
from target_sections import activations, adapting, calls, section

import packmul
from packmul.bench.grid import Grid
from packmul.bench.table import Table
from packmul.cli import options

CASES = {
    "activations": activations.against_gaussian,
    "exact": calls.exact,
    "small": calls.small_weight,
    "backward": adapting.backward,
    "adapters": adapting.adapters,
    "input_scale": calls.input_scale,
    "operators": calls.operators,
}


def measure(arguments: argparse.Namespace) -> None:
    sections, inputs = arguments.sections or CASES, arguments.shape[1]
    formats = options.choose_formats(arguments.formats, inputs)
    if arguments.formats is None:
        formats = [name for name in formats if packmul.format_info(name).block_values > 1]
    if not formats:
        raise packmul.Error(f"no quantized format fits rows of {inputs} values")
    arguments.formats = formats
    grid = Grid(script.start(arguments), arguments.shape, (1, 32, 512), arguments.seconds)
    cases = [CASES[name](grid, arguments) for name in sections]
    caption = "Weight: {} x {}, median time of a call".format(*grid.shape)
    cells = Table(caption, section.COLUMNS, itertools.chain(*cases)).show()
    print("", *filter(None, map(section.miss, cells)), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__)
    add, names = parser.add_argument, ", ".join(CASES)
    known = options.expecting(f"any of {names}", str, CASES.__contains__)
    add("sections", nargs="*", type=known, metavar="SECTION", help=f"{names} (default: all)")
    add("--formats", nargs=1, metavar="NAME,...", help="default: every quantized format")
    add("--shape", type=options.shape, default="4096x4096", metavar="NxK")
    script.add_timing(parser, seconds=0.5, threads=2)
    add(
        "--recorded-model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="NAME",
        help="the Llama-like model, or its folder, whose activations are recorded",
    )
    return script.run(parser, argv, measure)


if __name__ == "__main__":
    sys.exit(main())
