"""The options of `packmul run`, of which `chat` and `serve` share those for the model."""

import argparse
from typing import Any

import packmul
from packmul.cli import options
from packmul.recipe.mixtures import Mixture

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FORMAT = "q4_k"
DEFAULT_PERPLEXITY_TOKENS = 1024


def add_parser(subparsers: Any) -> None:
    parser = options.add_command(
        subparsers,
        "run",
        _handle,
        "answer a prompt with a GGUF file, or with a model packed on the spot",
        "Answers a prompt, through the model's chat template if it has one. A GGUF file or another "
        "tool's quantized checkpoint runs as it is stored. A float model is packed first, and its "
        "size, tokens a second and perplexity are then printed beside the float model's.",
        'model.gguf --prompt "What is gravity?"',
        "model-f16.gguf --format q4_k --json",
        "model.gguf --device cuda",
        "some-org/model-GGUF --gguf-file model-Q4_K_M.gguf",
        'openai-community/gpt2 --format q8_0 --prompt "Once upon a time"',
    )
    add_model_options(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="what to answer, or to continue")
    parser.add_argument(
        "--max-new-tokens",
        type=options.count,
        default=96,
        metavar="N",
        help="longest answer (default: %(default)s)",
    )
    parser.add_argument(
        "--perplexity-tokens",
        type=options.count,
        metavar="N",
        help=f"how much text to score (default: {DEFAULT_PERPLEXITY_TOKENS} beside a float model, "
        "and otherwise none)",
    )
    parser.add_argument("--no-compare", action="store_true", help="do not load the float model")
    parser.set_defaults(default_tokens=DEFAULT_PERPLEXITY_TOKENS)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object at the end, and nothing else"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a GGUF file, a folder or a Hugging Face name (default: %(default)s)",
    )
    parser.add_argument(
        "--gguf-file", metavar="NAME", help="which GGUF to take from a repository or a folder"
    )
    parser.add_argument(
        "--format",
        help=f"a format or a mixture (default: {DEFAULT_FORMAT}; if quantized, as stored)",
    )
    options.add_layer_options(parser, "some layers, such as lm_head=q8_0")
    parser.add_argument(
        "--device", default="cpu", help="where to compute, such as cuda (default: %(default)s)"
    )
    options.add_compute_options(parser)
    parser.set_defaults(default_format=DEFAULT_FORMAT)


def add_context_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=options.count,
        metavar="N",
        help="most tokens of a prompt and its answer together (default: the model's limit)",
    )


def check_model_options(arguments: argparse.Namespace) -> None:
    """A mistyped format or PACKMUL_BACKEND should not wait for torch and transformers to load."""
    if arguments.format is not None:
        Mixture.named(arguments.format)
    layer_formats: dict[str, str] = {}
    for pattern, name in arguments.layer_format:
        layer_formats.setdefault(pattern, packmul.format_info(name).name)
    arguments.layer_format = layer_formats
    packmul.backend()


def _handle(arguments: argparse.Namespace) -> None:
    check_model_options(arguments)
    from packmul.cli.run.demo import run_demo

    run_demo(arguments)
