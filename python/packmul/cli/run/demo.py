"""The steps of `packmul run`: load, pack, answer, compare."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

import packmul
from packmul import Error
from packmul._base.text import one_line, printable, size_text
from packmul.bench import language
from packmul.models import hub, load_tokenizer, prequantized
from packmul.models.language.configs import build_config
from packmul.models.language.hparams import Hyperparameters
from packmul.models.loading.into import naming_file
from packmul.models.placing import checked_device
from packmul.models.slots import release_checkpoint
from packmul.pretrained import from_pretrained

# Above this, a float32 copy (4 GB) is not worth the risk of running out of memory.
_MOST_PARAMETERS_IN_FLOAT32 = 10**9
_JSON_VERSION = 1


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float | None
    """After the first token, which waits for the prompt."""

    def summary(self) -> str:
        speed = "" if self.tokens_per_second is None else f", {self.tokens_per_second:.1f} a second"
        return f"Tokens: {self.prompt_tokens} in the prompt, {self.new_tokens} new{speed}."


def run_demo(arguments: argparse.Namespace) -> None:
    if arguments.prompt is not None:
        _check_prompt(arguments.prompt)
    device = checked_device("--device", arguments.device)
    if device.type == "meta":
        raise Error("--device: meta has no values to compute with")
    is_gguf = hub.is_gguf(arguments.model, {"gguf_file": arguments.gguf_file})
    _format(arguments, is_gguf)  # to refuse bad options before a download
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)

    def show(text: object) -> None:
        if not arguments.json:
            print(printable(str(text)), flush=True)

    with _quiet_transformers(), packmul.precision(arguments.precision):
        # All that can be checked comes before the weights are loaded.
        source, config = _open_gguf(arguments) if is_gguf else _open_checkpoint(arguments)
        is_quantized = is_gguf or prequantized.is_published(source, config, {})
        format = _format(arguments, is_quantized)
        if arguments.perplexity_tokens and config.is_encoder_decoder:
            raise Error("--perplexity-tokens needs a causal language model")
        tokenizer = load_tokenizer(source)
        usual = "What is gravity?" if tokenizer.chat_template else "The history of computing began"
        prompt = arguments.prompt or usual
        prompt_tokens = encode_prompt(tokenizer, prompt)
        new_tokens = _answer_length(config, prompt_tokens, arguments.max_new_tokens)

        show(f"Model: {one_line(source)}")
        packed = _load_packed(source, format, arguments).to(device)
        report = packed.quantization_report
        show(f"{report if format else _as_stored(packed)}\n\n> {prompt}\n")
        reply = _generate(packed, tokenizer, prompt_tokens, new_tokens, printing=not arguments.json)
        figures, scored = None, None
        if is_quantized or arguments.no_compare:
            show(f"\n{reply.summary()}")
            if arguments.perplexity_tokens:
                tokens, start = language.text_to_score(tokenizer, arguments.perplexity_tokens)
                scored = language.perplexity(packed, tokens, start)
                show(f"Perplexity: {scored:.2f} over {len(tokens) - 1} tokens of Python's manual.")
        else:
            print("\nMeasuring beside the float model...", file=sys.stderr)
            floats = _load_floats(source, packed.num_parameters())
            floats = {name: model.to(device) for name, model in floats.items()}
            count = arguments.perplexity_tokens or arguments.default_tokens
            figures = language.comparison(packed, floats, tokenizer, count)
            scored = figures.perplexity.packed
            show(f"\n{figures}")

    if arguments.json:
        result = {
            "version": _JSON_VERSION,
            "model": source,
            "bytes": report.bytes_after,
            "bits_per_weight": report.bits_per_weight,
            "formats": Counter(weight.format for weight in report.packed),
            "device": str(device),
            "backend": packmul.backend(device),
            "threads": torch.get_num_threads(),
            "prompt": prompt,
            "answer": asdict(reply),
            "perplexity": scored,
            "comparison": None if figures is None else asdict(figures),
        }
        print(json.dumps(result, indent=2))


def _format(arguments: argparse.Namespace, is_quantized: bool) -> str | None:
    if arguments.format is not None:
        return str(arguments.format)
    if is_quantized and (arguments.layer_format or arguments.pure):
        option = "--pure" if arguments.pure else "--layer-format"
        raise Error(f"with a GGUF or a quantized checkpoint, {option} needs --format")
    return None if is_quantized else arguments.default_format


def _as_stored(model: Any) -> str:
    report = model.quantization_report
    counts = Counter(weight.format or "in float" for weight in report).most_common()
    formats = ", ".join(f"{count} {name}" for name, count in counts)
    return f"{type(model).__name__} of {size_text(report.bytes_after)} (weights: {formats})"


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


def _open_gguf(arguments: argparse.Namespace) -> tuple[str, Any]:
    """The file's path on this machine, and its configuration."""
    with hub.open_gguf(arguments.model, {"gguf_file": arguments.gguf_file}) as tensors:
        with naming_file(tensors):
            config = build_config(Hyperparameters(tensors), {})
        source = str(tensors.path)
    loader = hub.model_class(config)
    if not loader.can_generate():
        raise Error(f"{source!r} is a {loader.__name__}, which cannot generate text")
    return source, config


def _open_checkpoint(arguments: argparse.Namespace) -> tuple[str, Any]:
    source = hub.checked_source(arguments.model)
    config = hub.load_config(source)
    loader = hub.model_class(config)
    generates = issubclass(loader, hub.import_transformers().GenerationMixin)
    if not generates or config.is_encoder_decoder:
        raise Error(f"{source!r} is a {loader.__name__}; run needs a causal language model")
    return source, config


def _load_packed(source: str, format: str | None, arguments: argparse.Namespace) -> Any:
    # Every processor is quick at float32, and packed weights are no larger for it.
    model, info = from_pretrained(
        source,
        format,
        pure=arguments.pure,
        layer_formats=arguments.layer_format or None,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(info["missing_keys"]):
        raise Error(f"{source!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def _load_floats(source: str, parameters: int) -> dict[str, Any]:
    floats = {"bfloat16": from_pretrained(source, dtype=torch.bfloat16)}
    if parameters > _MOST_PARAMETERS_IN_FLOAT32:
        return floats
    floats["float32"] = from_pretrained(source, dtype=torch.float32)
    for model in floats.values():
        # Weights in a mapped file are not aligned to cache lines, which may slow the float model.
        release_checkpoint(model)
    return floats


def encode_prompt(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt's tokens, as a user's turn where the model has a chat template."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        try:
            encoded = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_dict=True
            )
        except Exception as error:
            raise Error(f"the model's chat template fails: {error}") from error
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise Error("the tokenizer made no tokens of the prompt")
    return torch.tensor([encoded["input_ids"]])


def _answer_length(config: Any, prompt: torch.Tensor, wanted: int) -> int:
    """How many new tokens fit after the prompt."""
    length, context = prompt.shape[1], language.context_length(config)
    if context is None:
        return wanted
    if length >= context:
        raise Error(f"the prompt has {length} tokens, and the model's context holds {context}")
    return min(wanted, context - length)


def _generate(
    model: Any, tokenizer: Any, prompt: torch.Tensor, max_new_tokens: int, *, printing: bool
) -> Answer:
    """The greedy answer. With `printing`, it also goes to stdout word by word."""
    pieces = []

    def take_piece(text: str, stream_end: bool = False) -> None:
        pieces.append(text)
        if printing:
            print(printable(text), end="\n" if stream_end else "", flush=True)

    streamer = hub.import_transformers().TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    streamer.on_finalized_text = take_piece
    count, speed = language.generate(model, prompt, streamer, max_new_tokens=max_new_tokens)
    return Answer("".join(pieces), prompt.shape[1], count, speed.generation or None)
