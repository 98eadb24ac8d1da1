"""`packmul convert`."""

import argparse
import json
import os
from inspect import signature
from typing import Any

from packmul._base.text import printable_name
from packmul.cli.options import add_command, add_layer_options
from packmul.recipe.mixtures import (
    check_convertible,
    check_writable,
    mixture_names,
    writable_formats,
)


def add_parser(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "convert",
        _handle,
        "quantize a Hugging Face model, a safetensors file or a GGUF into a GGUF",
        "Writes a quantized GGUF, a few rows at a time. Llama, Mistral, Qwen2, Qwen3, Gemma, GPT-2 "
        "and T5 models are laid out for llama.cpp; others keep their tensor names.",
        "HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --format q4_k_m",
        "./my-llama out.gguf --format q3_k_m --layer-format output=q8_0",
        "./my-lora lora.gguf",
        "flux1-dev.safetensors flux.gguf --format q4_k",
        "model-f16.gguf model-q5.gguf --format q5_k_m --json",
        "./my-llama out.gguf --format q3_k_m --calibration wiki.txt --method gptq",
        "./my-llama out.gguf --bits 3.5 --calibration wiki.txt",
        "model-f16.gguf out.gguf --format iq2_xs --imatrix imatrix.gguf",
    )
    parser.add_argument(
        "source",
        metavar="IN",
        help="a Hub name, a model's or a PEFT adapter's folder, a .safetensors or a .gguf",
    )
    parser.add_argument("output", metavar="OUT", help="the GGUF to write; may be IN")
    parser.add_argument(
        "--format",
        metavar="F",
        help=f"a format ({', '.join(writable_formats())}) or one of llama.cpp's mixtures "
        f"({', '.join(mixture_names())}), in any case (default: q4_k)",
    )
    add_layer_options(
        parser, "the tensors whose names in OUT end like the glob pattern, such as attn_v=q8_0"
    )
    parser.add_argument(
        "--keep-names",
        action="store_true",
        help="keep the checkpoint's tensor names, for packmul.load_into rather than llama.cpp",
    )
    parser.add_argument(
        "--file",
        dest="filename",
        metavar="NAME",
        help="a file or subfolder of IN, such as model-f16.gguf",
    )
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub repository")
    parser.add_argument(
        "--architecture", metavar="NAME", help="general.architecture, where names are kept"
    )
    parser.add_argument(
        "--pre-tokenizer", metavar="NAME", help="tokenizer.ggml.pre, if it is not recognized"
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="for an adapter: its model, in place of the one it names"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    _add_calibration_options(parser.add_argument_group("calibration"))


def _add_calibration_options(group: Any) -> None:
    group.add_argument(
        "--calibration", metavar="TEXT", help="a text file to run the model on, and round by"
    )
    group.add_argument(
        "--method",
        metavar="M",
        help="importance (the default), gptq, awq, awq+gptq or smoothquant",
    )
    group.add_argument(
        "--calibration-tokens",
        type=int,
        metavar="N",
        help="how much of the text to use (default: 65536)",
    )
    group.add_argument(
        "--bits",
        type=float,
        metavar="B",
        help="in place of --format, a size in bits a weight, spent where it helps the output most",
    )
    group.add_argument(
        "--imatrix", metavar="FILE", help="round by this importance matrix of llama.cpp's"
    )
    group.add_argument(
        "--save-imatrix", metavar="FILE", help="write the importance matrix that the text gives"
    )


def _handle(arguments: argparse.Namespace) -> None:
    # A mistyped format should not wait for PyTorch to load.
    if arguments.format is not None:
        check_convertible(arguments.format)
    overrides: dict[str, str] = {}
    for pattern, format in arguments.layer_format:
        check_writable(format)
        overrides.setdefault(pattern, format)
    if arguments.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from packmul.converter.job import convert

    # The other options have the names of its parameters.
    options = {
        key: it for key, it in vars(arguments).items() if key in signature(convert).parameters
    }
    report = convert(**options, layer_formats=overrides, progress=not arguments.quiet)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print("\n".join(map(printable_name, report.lines())))
