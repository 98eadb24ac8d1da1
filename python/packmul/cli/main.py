"""Parses the command line, runs a command, and turns any failure into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import packmul
from packmul._base.text import one_line
from packmul.cli import bench, chat, compare, convert, inspect, run, serve

_COMMANDS = (inspect, convert, compare, run, chat, serve, bench)

# As a shell reports SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_CLOSED_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `packmul` command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = arguments.handler(arguments) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("packmul: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_CLOSED_PIPE
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"packmul: error: {one_line(_describe(error))}", file=sys.stderr)
        return 1
    return status


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="packmul", description="Keep quantized weights packed and multiply them as they are."
    )
    parser.add_argument("--version", action="version", version=f"packmul {packmul.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show an error's traceback")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    for subparser in subparsers.choices.values():
        subparser.add_argument(
            "--traceback", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, packmul.Error | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (packmul --traceback shows where)"
