"""The options of `packmul chat`."""

import argparse
from typing import Any

from packmul.cli import options, run


def add_parser(subparsers: Any) -> None:
    parser = options.add_command(
        subparsers,
        "chat",
        _handle,
        "talk to a model in the terminal",
        "Answers each line that you type, and remembers the conversation. /clear forgets it, "
        "Ctrl-C stops an answer, and /exit or Ctrl-D leaves.",
        "model.gguf",
        'some-org/model-GGUF:Q4_K_M --system "Answer in French." --temperature 0.7',
    )
    run.add_model_options(parser)
    run.add_context_option(parser)
    parser.add_argument("--system", metavar="TEXT", help="instructions before the conversation")
    parser.add_argument(
        "--max-new-tokens",
        type=options.count,
        default=2048,
        metavar="N",
        help="longest answer (default: %(default)s)",
    )
    parser.add_argument(
        "--temperature",
        type=options.expecting("0, or from 0.001 to 2", float, lambda t: t == 0 or 1e-3 <= t <= 2),
        metavar="T",
        help="0 always takes the likeliest token (default: as the model's settings say)",
    )
    parser.add_argument(
        "--seed",
        type=options.expecting("a whole number of 64 bits", int, lambda it: 0 <= it < 2**64),
        metavar="N",
        help="makes sampled answers repeatable",
    )


def _handle(arguments: argparse.Namespace) -> None:
    run.check_model_options(arguments)
    from packmul.cli.chat.terminal import run_chat

    run_chat(arguments)
