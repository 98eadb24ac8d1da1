"""`packmul bench`: the speed of each format, or of a model, beside its peers."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import packmul
from packmul._base.text import one_line
from packmul.cli import options
from packmul.cli.options import expecting, listed
from packmul.cli.run import DEFAULT_FORMAT
from packmul.recipe.mixtures import Mixture

_STANDARD_OUTPUT = Path("-")
_FOR_WEIGHTS = "sparsity formats training device compile block rows shape"
_FOR_LANGUAGE = "gguf_file prompts contexts sequences rounds no_llama_cpp ik"
_FOR_ENCODERS = "batch tokens peer_models"
_FOR_MODELS = f"format new_tokens {_FOR_LANGUAGE} {_FOR_ENCODERS}"
_ENCODER_FORMAT = "q8_0"


def add_parser(subparsers: Any) -> None:
    parser = options.add_command(
        subparsers,
        "bench",
        _run,
        "time each format beside dense bf16 and ggml, or a model beside its peers",
        "Times F.linear on packed weights beside PyTorch's dense bf16, the machine's limits and, "
        "if llama-cpp-python is installed, ggml on its best path. int4 runs beside PyTorch's int4 "
        "kernel and, if onnx and onnxruntime are installed, MatMulNBits. With a language "
        "MODEL, times its `generate` instead, without speculation, and for a GGUF llama.cpp on the "
        "same file, at the best of its settings. An encoder, an image model or Whisper runs beside "
        "PyTorch and, if installed, OpenVINO or CTranslate2, with each one's error.",
        "--formats q4_k,q8_0 --rows 1,32",
        "model.gguf --ik ik_llama.cpp/build/bin/llama-bench",
        "model.gguf --prompts 128 --contexts 128 --json results.json",
        "google-bert/bert-base-uncased --batch 8 --tokens 256",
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
        help="how long each contender runs for each figure (default: 0.4; with --device, 0.04; "
        "with a MODEL, 1), or with a language MODEL, packmul in each turn",
    )
    add(
        "--json",
        type=Path,
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="also write JSON to FILE; without one, to standard output, and the table to stderr",
    )
    _add_model_options(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a model").add_argument
    add("model", nargs="?", metavar="MODEL", help="a GGUF file, a folder or a Hugging Face name")
    add(
        "--format",
        help=f"what to pack it in (default: {_ENCODER_FORMAT}; a language model, {DEFAULT_FORMAT} "
        "or if quantized, as stored)",
    )
    add(
        "--new-tokens",
        type=options.count,
        metavar="N",
        help="timed in generation (default: 32; Whisper, 64)",
    )

    add = parser.add_argument_group("an encoder, an image model or Whisper").add_argument
    for name, text in {
        "--batch": "texts, images or sounds at once (default: 1; sentences, 32)",
        "--tokens": "in each text (default: 128; sentence-transformers' `encode` gets sentences)",
    }.items():
        add(name, type=options.count, metavar="N", help=text)
    add("--peer-models", type=Path, metavar="FOLDER", help="keep the peers' converted models here")

    add = parser.add_argument_group(
        "a language model",
        "If any of --prompts, --contexts and --sequences is given, only those run.",
    ).add_argument
    add("--gguf-file", metavar="NAME", help="which GGUF to take from a repository or a folder")
    for name, text in {
        "--prompts": "time prompts of these lengths (default: 512,4096)",
        "--contexts": "time generation after so many tokens (default: 16,4096)",
        "--sequences": "time generation of so many sequences at once, after 16 tokens (default: 8)",
    }.items():
        add(name, type=options.rows, default=[], metavar="N,...", help=text)
    add("--rounds", type=options.count, metavar="N", help="turns of each engine (default: 3)")
    add("--no-llama-cpp", action="store_true", help="leave out llama.cpp")
    add(
        "--ik",
        type=expecting("the path of a program", Path, _is_program),
        metavar="PATH",
        help="also time ik_llama.cpp, through its llama-bench",
    )


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)


def _are_shares(numbers: list[float]) -> bool:
    return bool(numbers) and all(0 <= it < 1 for it in numbers)


def _run(arguments: argparse.Namespace) -> None:
    has_model = arguments.model is not None
    if has_model:
        _refuse(arguments, _FOR_WEIGHTS, "does not go with a MODEL")
    else:
        _refuse(arguments, _FOR_MODELS, "needs a MODEL")
    if arguments.json not in (None, _STANDARD_OUTPUT):
        options.check_writable(arguments.json)
        if _is_gguf(arguments.json):
            raise packmul.Error(
                f"--json would replace the GGUF {str(arguments.json)!r}. Name the MODEL before it"
            )
    (_time_model if has_model else _time_weights)(arguments)


def _refuse(arguments: argparse.Namespace, names: str, cause: str) -> None:
    for name in names.split():
        if getattr(arguments, name) not in (None, False, []):
            raise packmul.Error(f"--{name.replace('_', '-')} {cause}")


def _is_gguf(path: Path) -> bool:
    from packmul.checkpoints.source import starts_as_gguf

    return path.is_file() and starts_as_gguf(path)


def _time_model(arguments: argparse.Namespace) -> None:
    if arguments.format is not None:
        Mixture.named(arguments.format)

    import torch

    from packmul.bench import encoders

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if encoders.takes(arguments.model, arguments.gguf_file):
        _refuse(arguments, _FOR_LANGUAGE, "needs a language model")
        _time_calls(arguments)
    else:
        _refuse(arguments, _FOR_ENCODERS, "goes with neither a language model nor a GGUF")
        _time_generation(arguments)


def _time_calls(arguments: argparse.Namespace) -> None:
    from packmul.bench import calls, encoders, machine

    format, seconds = arguments.format or _ENCODER_FORMAT, arguments.seconds or 1
    sizes = arguments.batch, arguments.tokens, arguments.new_tokens
    workload = encoders.workload(arguments.model, *sizes)
    settings = {"model": arguments.model, "format": format, "precision": arguments.precision}
    with packmul.precision(arguments.precision):
        bench = calls.Bench(workload, format, arguments.peer_models)
        table = bench.table(seconds)
        _report(arguments, machine.survey(), settings | {"seconds": seconds}, table, bench.notes)


def _time_generation(arguments: argparse.Namespace) -> None:
    from packmul.bench import machine, model, search
    from packmul.bench.engines import Case

    lengths = arguments.prompts, arguments.contexts, arguments.sequences
    prompts, contexts, sequences = lengths if any(lengths) else ([512, 4096], [16, 4096], [8])
    steps = arguments.new_tokens or 32
    cases = [Case(it) for it in prompts] + [Case(it, steps) for it in contexts]
    cases += [Case(search.SHORT_CONTEXT, steps, it) for it in sequences]
    timing = {"seconds": arguments.seconds or 1, "rounds": arguments.rounds or 3}
    loaded, path = model.load(
        arguments.model, arguments.gguf_file, arguments.format, DEFAULT_FORMAT
    )
    bench = model.Bench(loaded, cases, **timing)
    bench.add_peers(path, not arguments.no_llama_cpp, arguments.ik)
    given = {it: getattr(arguments, it) for it in ("model", "gguf_file", "format", "precision")}
    with packmul.precision(arguments.precision):
        _report(arguments, machine.survey(), given | timing, bench.table(), bench.notes)


def _time_weights(arguments: argparse.Namespace) -> None:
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

    import torch

    from packmul.bench import cpu, device, machine, memory, sparse, training
    from packmul.bench.grid import Grid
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
    _report(arguments, grid.machine, settings | common, table, [])


def _report(
    arguments: argparse.Namespace,
    machine: Any,
    settings: dict[str, Any],
    table: Any,
    notes: list[str],
) -> None:
    from packmul.bench.table import to_json

    screen = sys.stderr if arguments.json == _STANDARD_OUTPUT else sys.stdout
    print(*machine.describe(), *(f"- {one_line(it)}" for it in notes), sep="\n", file=screen)
    document = to_json(machine, settings, table.show(screen))
    if arguments.json == _STANDARD_OUTPUT:
        sys.stdout.write(document)
    elif arguments.json:
        options.write_whole(arguments.json, document)
