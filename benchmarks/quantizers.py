"""Each quantizer's weighted error and time beside ggml's, on one thread, as Markdown.

python benchmarks/quantizers.py
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import script
import torch
from torch import Tensor

import packmul
from packmul.bench import ggml
from packmul.bench.table import markdown
from packmul.bench.timing import Contender, race
from packmul.bench.weights import gaussian, random_weight
from packmul.cli import options

SHAPE = 256, 1024
# The error of all zeros. Any quantizer does better.
WORST_ERROR = 1


def shares(format: str, importance: Tensor | None, seconds: float) -> Iterator[str]:
    """Of ggml's squared error, then of its time."""
    values, factors = random_weight(SHAPE), 1 if importance is None else importance.sqrt()
    weights = None if importance is None else importance.numpy()
    contenders = [
        Contender(
            "packmul",
            partial(packmul.quantize, values, format, importance=importance),
            values * factors,
            WORST_ERROR,
            values=lambda packed: packed.dequantize() * factors,
        ),
        Contender(
            "ggml",
            partial(ggml.quantize, values.numpy(), format, weights),
            values * factors,
            WORST_ERROR,
            values=lambda blocks: packmul.from_blocks(blocks, format, SHAPE).dequantize() * factors,
        ),
    ]
    ours, theirs = race(contenders, seconds).values()
    yield f"{(ours.error / theirs.error) ** 2:.2f}"
    yield f"{ours.seconds / theirs.seconds:.2f}"


def measure(arguments: argparse.Namespace) -> None:
    ggml.load()  # Without ggml, this says why.
    torch.set_num_threads(1)
    importance = (1.5 * gaussian(1, SHAPE[1])[0]).exp()
    rows = (
        [it, *shares(it, None, arguments.seconds), *shares(it, importance, arguments.seconds)]
        for it in options.choose_formats(arguments.formats, SHAPE[1])
        if ggml.has_format(it) and packmul.format_info(it).block_values > 1
    )
    for line in markdown(["format", "error", "time", "error with importance", "time"], rows):
        print(line, flush=True)


if __name__ == "__main__":
    parser = script.parser(__doc__)
    parser.add_argument("--formats", nargs="+", metavar="NAME", help="default: all of ggml's")
    parser.add_argument("--seconds", type=options.seconds, default=0.05, metavar="S")
    sys.exit(script.run(parser, None, measure))
