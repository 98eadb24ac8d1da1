"""The steps of `packmul run`: load, pack, answer, compare."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import packmul
from packmul import Error
from packmul.cli.run import answer
from packmul.cli.run.compare import comparison
from packmul.cli.terminal import one_line, printable
from packmul.models import from_pretrained, hub
from packmul.models.pretrained import release_checkpoint

# Above this, a float32 copy (4 GB) is not worth the risk of running out of memory.
_MOST_PARAMETERS_IN_FLOAT32 = 10**9


def run_demo(arguments: argparse.Namespace) -> None:
    source = hub.checked_source(arguments.model)
    if arguments.prompt is not None:
        _check_prompt(arguments.prompt)
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    with _quiet_transformers(), packmul.precision(arguments.precision):
        # All that can be checked comes before the weights are downloaded.
        config = _load_causal_config(source)
        tokenizer = _load_tokenizer(source)
        prompt = arguments.prompt or answer.default_prompt(tokenizer)
        prompt_tokens = answer.encode_prompt(tokenizer, prompt)
        new_tokens = answer.answer_length(config, prompt_tokens, arguments.max_new_tokens)

        print(f"Model: {one_line(source)}", flush=True)
        packed = _load_packed(source, arguments.format, dict(arguments.layer_format))
        print(printable(f"{packed.quantization_report}\n\n> {prompt}\n"), flush=True)
        answer.print_answer(packed, tokenizer, prompt_tokens, new_tokens)
        if not arguments.no_compare:
            print("\nMeasuring beside the float model...", file=sys.stderr)
            floats = _load_floats(source, packed.num_parameters())
            print("\n" + comparison(packed, floats, tokenizer, arguments.perplexity_tokens))


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise Error("the prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise Error("the prompt is not valid UTF-8") from None


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silences advice meant for programmers. Downloads still show their progress on a terminal."""
    logging = hub.import_transformers().logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()


def _load_causal_config(source: str) -> Any:
    config = hub.load_config(source)
    loader = hub.model_class(config)
    generates = issubclass(loader, hub.import_transformers().GenerationMixin)
    if not generates or config.is_encoder_decoder:
        raise Error(f"{source!r} is a {loader.__name__}; run needs a causal language model")
    return config


def _load_tokenizer(source: str) -> Any:
    auto_tokenizer = hub.import_transformers().AutoTokenizer
    with hub.loading("the tokenizer of", source):
        tokenizer = auto_tokenizer.from_pretrained(source, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Error(f"{source!r} has no tokenizer files")
    return tokenizer


def _load_packed(source: str, format: str, layer_formats: dict[str, str]) -> Any:
    # Every processor is quick at float32, and packed weights are no larger for it.
    model, info = from_pretrained(
        source, format, layer_formats=layer_formats, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(info["missing_keys"]):
        raise Error(f"{source!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def _load_floats(source: str, parameters: int) -> dict[str, Any]:
    if parameters > _MOST_PARAMETERS_IN_FLOAT32:
        return {"bfloat16": from_pretrained(source, dtype=torch.bfloat16)}
    floats = {
        "bfloat16": from_pretrained(source, dtype=torch.bfloat16),
        "float32": from_pretrained(source, dtype=torch.float32),
    }
    for model in floats.values():
        # Weights in a mapped file are not aligned to cache lines, which may slow the float model.
        release_checkpoint(model)
    return floats
