"""`packmul bench`: each format's speed beside dense bf16, ggml and the machine's limits."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import packmul

_STANDARD_OUTPUT = Path("-")
# The error of fewer outputs varies too much to tell a right result from a wrong one.
_FEWEST_OUTPUTS = 16
_MOST_THREADS = 1024

_Results = tuple[Any, Any, Sequence[Any]]
"""What was measured on, the settings and the cells."""


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time each format beside dense bf16 and ggml",
        description="Times F.linear on packed weights beside PyTorch's dense bf16, the machine's "
        "limits and, if llama-cpp-python is installed, ggml on its best path. int4 runs beside "
        "PyTorch's int4 kernel and, if onnx and onnxruntime are installed, MatMulNBits.",
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--sparsity",
        type=_parse_sparsities,
        nargs="?",
        const=[0, 0.5, 0.8, 0.9],
        metavar="SHARE,...",
        help="time block-sparse int8 beside PyTorch's int8 instead, with these shares of zeros "
        "(default: 0,0.5,0.8,0.9)",
    )
    weights.add_argument(
        "--formats",
        nargs="+",
        metavar="NAME",
        help="such as q4_k,int4_g32 (default: all that fit the shape)",
    )
    weights.add_argument(
        "--training",
        type=_parse_recipes,
        nargs="?",
        const=["mxfp8", "mxfp4", "mxint8"],
        metavar="FORMAT,...",
        help="time a layer's forward and backward pass instead, beside plain bf16 and, if it is "
        "installed, torchao's emulation (default: mxfp8,mxfp4,mxint8)",
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="time bfloat16 inputs on a PyTorch device instead, such as cuda or mps, beside dense "
        "bf16, the memory's bandwidth and decoding with PyTorch operators",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="with --training, run torchao under torch.compile",
    )
    parser.add_argument(
        "--block",
        type=_parse_block,
        metavar="NxK",
        help="with --sparsity, the outputs and inputs in a block of zeros (default: 1x4)",
    )
    parser.add_argument(
        "--rows",
        type=parse_rows,
        metavar="M,...",
        help="rows of activations (default: 1,8,32,512; with --training, 512; with --device, "
        "1,16,4096)",
    )
    parser.add_argument(
        "--shape",
        type=parse_shape,
        metavar="NxK",
        help="the weight's outputs and inputs (default: 4096x4096; with --device, 8192x8192)",
    )
    parser.add_argument(
        "--threads",
        type=parse_threads,
        metavar="N",
        help="for every contender (default: PyTorch's)",
    )
    parser.add_argument(
        "--precision",
        choices=("fast", "exact"),
        default="fast",
        help="packmul's mode (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=parse_seconds,
        metavar="S",
        help="how long each contender runs for each figure (default: 0.4; with --device, 0.04)",
    )
    parser.add_argument(
        "--json",
        type=_parse_json_path,
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="also write JSON to FILE; without one, to standard output, and the table to stderr",
    )
    parser.set_defaults(handler=_run)


def parse_rows(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"expected positive numbers such as 1,8,32, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)x(\d+)", text.lower())
    if match is None or int(match[2]) == 0:
        raise argparse.ArgumentTypeError(f"expected a shape such as 4096x4096, not {text!r}")
    if int(match[1]) < _FEWEST_OUTPUTS:
        raise argparse.ArgumentTypeError(
            f"checking a result takes at least {_FEWEST_OUTPUTS} outputs, not {match[1]}"
        )
    return int(match[1]), int(match[2])


def parse_threads(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MOST_THREADS} threads, not {text!r}")
    return int(text)


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return seconds


def choose_formats(words: Sequence[str] | None, inputs: int) -> list[str]:
    """The formats that `words` list, or without any, all whose blocks fit a row of `inputs`."""
    fitting = [it for it in packmul.formats() if inputs % packmul.format_info(it).block_values == 0]
    if words is None:
        return fitting
    named = [packmul.format_info(name) for name in " ".join(words).replace(",", " ").split()]
    if not named:
        raise packmul.Error("--formats names no format")
    for info in named:
        if inputs % info.block_values:
            raise packmul.Error(
                f"{info.name} stores rows in blocks of {info.block_values} values, but the weight "
                f"has {inputs} inputs. These fit: {', '.join(fitting)}"
            )
    return list(dict.fromkeys(info.name for info in named))


def _parse_sparsities(text: str) -> list[float]:
    try:
        shares = [float(word) for word in text.split(",")]
    except ValueError:
        shares = [math.nan]
    if not all(0 <= share < 1 for share in shares):
        raise argparse.ArgumentTypeError(f"expected shares below 1, such as 0,0.8, not {text!r}")
    return list(dict.fromkeys(shares))


def _parse_recipes(text: str) -> list[str]:
    if not (names := text.lower().replace(",", " ").split()):
        raise argparse.ArgumentTypeError(f"expected formats such as mxfp8,nvfp4, not {text!r}")
    return list(dict.fromkeys(names))


def _parse_block(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text.lower())) is None:
        raise argparse.ArgumentTypeError(f"expected a block such as 1x4, not {text!r}")
    return int(match[1]), int(match[2])


def _parse_json_path(text: str) -> Path:
    """Refuses now what would otherwise fail after minutes of measuring."""
    path = Path(text)
    if path == _STANDARD_OUTPUT:
        return path
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{path} cannot be written")
    return path


def _run(arguments: argparse.Namespace) -> int:
    on_device = arguments.device is not None
    arguments.shape = arguments.shape or ((8192, 8192) if on_device else (4096, 4096))
    arguments.seconds = arguments.seconds or (0.04 if on_device else 0.4)
    formats = choose_formats(arguments.formats, arguments.shape[1])
    if on_device and (arguments.training or arguments.sparsity is not None):
        raise packmul.Error("--device goes with neither --training nor --sparsity")
    if arguments.block and arguments.sparsity is None:
        raise packmul.Error("--block needs --sparsity")
    if arguments.compile and arguments.training is None:
        raise packmul.Error("--compile needs --training")
    usual_rows = [1, 16, 4096] if on_device else [512] if arguments.training else [1, 8, 32, 512]
    arguments.rows = arguments.rows or usual_rows

    import torch

    from packmul.bench import memory, report
    from packmul.operands.schemes import scheme_of

    for name in arguments.training or ():
        scheme_of(name)
    memory.require_room(arguments.shape, max(arguments.rows))
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    table = sys.stderr if arguments.json == _STANDARD_OUTPUT else sys.stdout
    measure = _measure_device if on_device else _measure_processor
    results = measure(arguments, formats, partial(print, file=table, flush=True))
    if arguments.json == _STANDARD_OUTPUT:
        sys.stdout.write(report.to_json(*results))
    elif arguments.json:
        report.write_whole(arguments.json, report.to_json(*results))
    return 0


def _measure_device(
    arguments: argparse.Namespace, formats: list[str], show: Callable[..., None]
) -> _Results:
    from packmul.bench.device import grid, hardware, table
    from packmul.bench.grid import Settings

    here = hardware.survey(hardware.open_device(arguments.device), arguments.seconds)
    settings = Settings(
        formats, arguments.rows, arguments.shape, arguments.precision, arguments.seconds
    )
    show(table.heading(here, settings))
    cells = []
    for cell in grid.measure(here, settings):
        cells.append(cell)
        show(table.table_row(cell))
    return here, settings, cells


def _measure_processor(
    arguments: argparse.Namespace, formats: list[str], show: Callable[..., None]
) -> _Results:
    from packmul.bench import grid, machine, report, sparse, training

    common = arguments.rows, arguments.shape, arguments.precision, arguments.seconds
    here = machine.survey()
    settings: grid.Settings | sparse.Settings | training.Settings
    cells: list[grid.Cell | sparse.Cell | training.Cell] = []
    if arguments.training:
        settings = training.Settings(
            arguments.training,
            arguments.rows,
            arguments.shape,
            arguments.seconds,
            arguments.compile,
        )
        show(*report.describe(here)[:-1], training.heading(settings), sep="\n")
        for training_cell in training.measure(settings):
            cells.append(training_cell)
            show(training.table_row(training_cell))
    elif arguments.sparsity is None:
        settings = grid.Settings(formats, *common)
        show(report.heading(here, settings))
        for cell in grid.measure(settings, with_ggml=not here.ggml_missing):
            cells.append(cell)
            show(report.table_row(here, cell))
    else:
        settings = sparse.Settings(arguments.sparsity, arguments.block or (1, 4), *common)
        show(*report.describe(here)[:-1], sparse.heading(settings), sep="\n")
        for sparse_cell in sparse.measure(settings):
            cells.append(sparse_cell)
            show(sparse.table_row(sparse_cell))
    return here, settings, cells
