"""What the scripts that time have in common: options, the machine's description and errors."""

import argparse
import sys
from collections.abc import Callable, Sequence

import torch

import packmul
from packmul.bench import machine
from packmul.cli import options


def parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def add_timing(parser: argparse.ArgumentParser, seconds: float, threads: int | None = None) -> None:
    threads = threads or torch.get_num_threads()
    parser.add_argument("--threads", type=options.threads, default=threads, metavar="N")
    parser.add_argument(
        "--seconds",
        type=options.seconds,
        default=seconds,
        metavar="S",
        help="how long each contender runs for each figure (default: %(default)s)",
    )


def start(arguments: argparse.Namespace, device: str | None = None) -> machine.Machine:
    torch.set_num_threads(arguments.threads)
    here = machine.survey(device, arguments.seconds)
    print(*here.describe(), sep="\n", flush=True)
    return here


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    handler: Callable[[argparse.Namespace], int | None],
) -> int:
    try:
        return handler(parser.parse_args(argv)) or 0
    except (packmul.Error, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
