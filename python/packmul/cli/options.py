"""What the commands and the benchmark scripts share: a parser's layout and the types of options."""

import argparse
import contextlib
import math
import os
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import packmul

# The error of fewer outputs varies too much to tell a right result from a wrong one.
_FEWEST_OUTPUTS = 16
_MOST_THREADS = 1024

_Value = TypeVar("_Value")
#: Runs a command. It may return an exit status.
_Handler = Callable[[argparse.Namespace], int | None]


def add_command(
    subparsers: Any, name: str, handler: _Handler, help: str, text: str, *examples: str
) -> argparse.ArgumentParser:
    lines = (f"  packmul {name} {it}" for it in examples)
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name,
        help=help,
        description=textwrap.fill(text, 78),
        epilog="\n".join(["examples:", *lines]) if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(handler=handler)
    return parser


def expecting(
    wanted: str, parse: Callable[[str], _Value], is_valid: Callable[[_Value], object] = bool
) -> Callable[[str], _Value]:
    """An option's type, which says what was `wanted` if the text is something else."""

    def convert(text: str) -> _Value:
        with contextlib.suppress(ValueError):
            if is_valid(value := parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


def listed(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    return lambda text: list(dict.fromkeys(map(parse, text.replace(",", " ").split())))


def sizes(text: str) -> tuple[int, int]:
    outputs, inputs = text.lower().split("x")
    return int(outputs), int(inputs)


count = expecting("a whole number above zero", int, lambda it: it > 0)
threads = expecting(
    f"a number of threads above zero, up to {_MOST_THREADS}", int, lambda n: 0 < n <= _MOST_THREADS
)
seconds = expecting("a positive number of seconds", float, lambda it: 0 < it < math.inf)
rows = expecting("positive numbers such as 1,8,32", listed(int), lambda it: min(it) > 0)
shape = expecting(
    f"a shape such as 4096x4096, with at least {_FEWEST_OUTPUTS} outputs",
    sizes,
    lambda it: it[0] >= _FEWEST_OUTPUTS and it[1] > 0,
)


def add_layer_options(parser: argparse.ArgumentParser, layers: str) -> None:
    """`layers` tells the user what a pattern matches."""
    parser.add_argument(
        "--layer-format",
        type=expecting("PATTERN=FORMAT", lambda text: text.rpartition("=")[::2], lambda it: it[0]),
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help=f"another format for {layers}; may be repeated, and the first match counts",
    )
    parser.add_argument(
        "--pure", action="store_true", help="give every matrix the named format, even the head"
    )


def add_compute_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=threads, metavar="N", help="for all that runs (default: PyTorch's choice)"
    )
    parser.add_argument(
        "--precision",
        choices=("fast", "exact"),
        default="fast",
        help="of the packed products (default: %(default)s)",
    )


def choose_formats(words: Sequence[str] | None, inputs: int) -> list[str]:
    """The formats that `words` list, or without any, all whose blocks fit a row of `inputs`."""
    fitting = [it for it in packmul.formats() if inputs % packmul.format_info(it).block_values == 0]
    if words is None:
        return fitting
    if not (names := listed(lambda it: packmul.format_info(it).name)(" ".join(words))):
        raise packmul.Error("--formats names no format")
    for info in map(packmul.format_info, names):
        if inputs % info.block_values:
            raise packmul.Error(
                f"{info.name} stores rows in blocks of {info.block_values} values, but the weight "
                f"has {inputs} inputs. These fit: {', '.join(fitting)}"
            )
    return names


def check_writable(path: Path) -> None:
    """Refuses now what would otherwise fail after minutes of work."""
    if path.is_dir():
        cause = "it is a folder"
    elif not path.parent.is_dir():
        cause = f"there is no folder {str(path.parent)!r}"
    elif not os.access(path if path.exists() else path.parent, os.W_OK):
        cause = "it is read-only"
    else:
        return
    raise packmul.Error(f"cannot write {str(path)!r}: {cause}. Give a file in a writable folder")


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file in one step, so that no reader sees a part of it."""
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # A pipe or a device must not be replaced.
        return
    path = path.resolve()
    partial = path.with_name(f".packmul-{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
