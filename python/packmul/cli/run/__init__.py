"""The options of `packmul run`."""

from __future__ import annotations

import argparse
from typing import Any

import packmul

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="pack a language model, answer a prompt, and compare it with the float model",
        description="Packs a causal language model, answers a prompt, and prints its size, "
        "tokens a second and perplexity beside the float model's.",
    )
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )
    parser.add_argument("--format", default="q5_k", help="weight format (default: %(default)s)")
    parser.add_argument(
        "--layer-format",
        type=_layer_format,
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help="another format for some layers, such as lm_head=q8_0; may be repeated",
    )
    parser.add_argument("--prompt", metavar="TEXT", help="what to answer, or to continue")
    parser.add_argument(
        "--max-new-tokens",
        type=_positive,
        default=96,
        metavar="N",
        help="longest answer (default: %(default)s)",
    )
    parser.add_argument(
        "--perplexity-tokens",
        type=_positive,
        default=1024,
        metavar="N",
        help="how much text to score (default: %(default)s)",
    )
    parser.add_argument(
        "--threads", type=_positive, metavar="N", help="for both models (default: PyTorch's choice)"
    )
    parser.add_argument(
        "--precision",
        choices=("fast", "exact"),
        default="fast",
        help="of the packed products (default: %(default)s)",
    )
    parser.add_argument(
        "--no-compare", action="store_true", help="only answer; do not load the float model"
    )
    parser.set_defaults(handler=_handle)


def _handle(arguments: argparse.Namespace) -> int:
    # A mistyped format or PACKMUL_BACKEND should not wait for torch and transformers to load.
    packmul.format_info(arguments.format)
    packmul.backend()
    from packmul.cli.run.demo import run_demo

    run_demo(arguments)
    return 0


def _layer_format(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    try:
        return pattern, packmul.format_info(format).name
    except packmul.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)
