"""The options of `packmul compare`."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from packmul.cli.compare.report import Comparison, check_plot, save_plot
from packmul.cli.options import add_command, expecting

_count = expecting("a whole number", int, lambda it: it >= 0)
_limit = expecting("a number from 0 up, such as 0.1", float, lambda it: 0 <= it < math.inf)


def add_parser(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "compare",
        _handle,
        "show how far each tensor of one model is from another's",
        "Prints each tensor's error |B - A| / |A|, worst first. A model for llama.cpp can be "
        "compared with the Hugging Face model that it came from: names and row order are matched.",
        "HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf",
        "model-f16.gguf model-q4.gguf --top 10 --plot errors.png",
        "flux1-dev.safetensors flux.gguf --json",
        "old.gguf new.gguf --max-error 0",
    )
    kinds = "a .gguf, a .safetensors, a model's folder or a Hub name"
    parser.add_argument("a", metavar="A", help=f"the reference: {kinds}")
    parser.add_argument("b", metavar="B", help="the model to measure against it, likewise")
    for side in "ab":
        parser.add_argument(
            f"--file-{side}", metavar="NAME", help=f"a file or subfolder of {side.upper()}"
        )
    parser.add_argument("--top", type=_count, metavar="N", help="list only the N worst tensors")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the errors in a .png, .svg or .pdf"
    )
    parser.add_argument(
        "--max-error",
        type=_limit,
        metavar="X",
        help="fail if an error is above X, such as 0.1, or a tensor has no counterpart",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def _handle(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        check_plot(arguments.plot)
    from packmul.cli.compare.measure import compare

    sides = (arguments.a, arguments.file_a), (arguments.b, arguments.file_b)
    comparison = compare(*sides, progress=not arguments.quiet)
    if arguments.json:
        print(json.dumps(comparison.to_dict(arguments.top), indent=2, allow_nan=False))
    else:
        print("\n".join(comparison.lines(arguments.top)))
    if arguments.plot is not None:
        save_plot(comparison, arguments.plot)
    return 0 if arguments.max_error is None else _judge(comparison, arguments.max_error)


def _judge(comparison: Comparison, limit: float) -> int:
    above = sum(not tensor.error <= limit for tensor in comparison.tensors)
    unmatched = comparison.unmatched
    if above or unmatched:
        print(
            f"packmul: tensors with an error above {limit:g}: {above}; "
            f"without a counterpart: {unmatched}",
            file=sys.stderr,
        )
    return 1 if above or unmatched else 0
