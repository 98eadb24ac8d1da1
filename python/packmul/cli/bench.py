"""`packmul bench`: each format's speed beside dense bf16, ggml and the machine's limits."""

import argparse
import sys
from pathlib import Path
from typing import Any

import packmul
from packmul.cli import options
from packmul.cli.options import expecting, listed

_STANDARD_OUTPUT = Path("-")


def add_parser(subparsers: Any) -> None:
    parser = options.add_command(
        subparsers,
        "bench",
        _run,
        "time each format beside dense bf16 and ggml",
        "Times F.linear on packed weights beside PyTorch's dense bf16, the machine's limits and, "
        "if llama-cpp-python is installed, ggml on its best path. int4 runs beside PyTorch's int4 "
        "kernel and, if onnx and onnxruntime are installed, MatMulNBits.",
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--sparsity",
        type=expecting("shares below 1, such as 0,0.8", listed(float), _are_shares),
        nargs="?",
        const="0,0.5,0.8,0.9",
        metavar="SHARE,...",
        help="time block-sparse int8 beside PyTorch's int8 instead, with these shares of zeros "
        "(default: %(const)s)",
    )
    weights.add_argument(
        "--formats",
        nargs="+",
        metavar="NAME",
        help="such as q4_k,int4_g32 (default: all that fit the shape)",
    )
    weights.add_argument(
        "--training",
        type=expecting("formats such as mxfp8,nvfp4", listed(str.lower)),
        nargs="?",
        const="mxfp8,mxfp4,mxint8",
        metavar="FORMAT,...",
        help="time a layer's forward and backward pass instead, beside plain bf16 and, if it is "
        "installed, torchao's emulation (default: %(const)s)",
    )
    add = parser.add_argument
    add(
        "--device",
        metavar="NAME",
        help="time bfloat16 inputs on a PyTorch device instead, such as cuda or mps, beside dense "
        "bf16, the memory's bandwidth and decoding with PyTorch operators",
    )
    add("--compile", action="store_true", help="with --training, run torchao under torch.compile")
    add(
        "--block",
        type=expecting(
            "a block such as 1x4", options.sizes, lambda it: 0 < min(it) <= max(it) < 1e9
        ),
        metavar="NxK",
        help="with --sparsity, the outputs and inputs in a block of zeros (default: 1x4)",
    )
    add(
        "--rows",
        type=options.rows,
        metavar="M,...",
        help="rows of activations (default: 1,8,32,512; with --training, 512; with --device, "
        "1,16,4096)",
    )
    add(
        "--shape",
        type=options.shape,
        metavar="NxK",
        help="the weight's outputs and inputs (default: 4096x4096; with --device, 8192x8192)",
    )
    options.add_compute_options(parser)
    add(
        "--seconds",
        type=options.seconds,
        metavar="S",
        help="how long each contender runs for each figure (default: 0.4; with --device, 0.04)",
    )
    add(
        "--json",
        type=Path,
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="also write JSON to FILE; without one, to standard output, and the table to stderr",
    )


def _are_shares(numbers: list[float]) -> bool:
    return bool(numbers) and all(0 <= it < 1 for it in numbers)


def _run(arguments: argparse.Namespace) -> None:
    on_device = arguments.device is not None
    shape = arguments.shape or ((8192, 8192) if on_device else (4096, 4096))
    seconds = arguments.seconds or (0.04 if on_device else 0.4)
    usual_rows = [1, 16, 4096] if on_device else [512] if arguments.training else [1, 8, 32, 512]
    rows = arguments.rows or usual_rows
    formats = options.choose_formats(arguments.formats, shape[1])
    if on_device and (arguments.training or arguments.sparsity):
        raise packmul.Error("--device goes with neither --training nor --sparsity")
    if arguments.block and not arguments.sparsity:
        raise packmul.Error("--block needs --sparsity")
    if arguments.compile and not arguments.training:
        raise packmul.Error("--compile needs --training")
    if arguments.json not in (None, _STANDARD_OUTPUT):
        options.check_writable(arguments.json)

    import torch

    from packmul.bench import cpu, device, machine, memory, sparse, training
    from packmul.bench.grid import Grid
    from packmul.bench.table import to_json
    from packmul.operands.schemes import scheme_of

    for name in arguments.training or ():
        scheme_of(name)
    memory.require_room(shape, max(rows))
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    common = {"rows": rows, "shape": shape, "precision": arguments.precision, "seconds": seconds}
    grid = Grid(machine.survey(arguments.device, seconds), **common)
    if arguments.training:
        settings = {"training": arguments.training, "compiled": arguments.compile}
        table = training.table(grid, *settings.values())
    elif arguments.sparsity:
        settings = {"sparsities": arguments.sparsity, "block": arguments.block or (1, 4)}
        table = sparse.table(grid, *settings.values())
    else:
        settings = {"formats": formats}
        table = (device if on_device else cpu).table(grid, formats)

    screen = sys.stderr if arguments.json == _STANDARD_OUTPUT else sys.stdout
    print(*grid.machine.describe(), sep="\n", file=screen)
    document = to_json(grid.machine, settings | common, table.show(screen))
    if arguments.json == _STANDARD_OUTPUT:
        sys.stdout.write(document)
    elif arguments.json:
        options.write_whole(arguments.json, document)
