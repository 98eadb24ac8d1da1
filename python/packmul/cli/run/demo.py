"""The steps of `packmul run`: load, pack, answer, compare."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch

import packmul
from packmul import Error
from packmul._base.text import one_line, printable, size_text
from packmul.bench import language
from packmul.cli.run.loading import open_model
from packmul.cli.run.text import check_prompt, encode_chat
from packmul.models import hub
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
        check_prompt(arguments.prompt)

    def show(text: object) -> None:
        if not arguments.json:
            print(printable(str(text)), flush=True)

    with open_model(arguments, decoder_only=False) as source:
        # All that can be checked comes before the weights are loaded.
        config, tokenizer, device = source.config, source.tokenizer, source.device
        if arguments.perplexity_tokens and config.is_encoder_decoder:
            raise Error("--perplexity-tokens needs a causal language model")
        usual = "What is gravity?" if tokenizer.chat_template else "The history of computing began"
        prompt = arguments.prompt or usual
        prompt_tokens = encode_prompt(tokenizer, prompt)
        new_tokens = _answer_length(config, prompt_tokens, arguments.max_new_tokens)

        show(f"Model: {one_line(source.name)}")
        packed = source.load()
        report = packed.quantization_report
        show(f"{report if source.format else _as_stored(packed)}\n\n> {prompt}\n")
        reply = _generate(packed, tokenizer, prompt_tokens, new_tokens, printing=not arguments.json)
        figures, scored = None, None
        if source.is_quantized or arguments.no_compare:
            show(f"\n{reply.summary()}")
            if arguments.perplexity_tokens:
                tokens, start = language.text_to_score(tokenizer, arguments.perplexity_tokens)
                scored = language.perplexity(packed, tokens, start)
                show(f"Perplexity: {scored:.2f} over {len(tokens) - 1} tokens of Python's manual.")
        else:
            print("\nMeasuring beside the float model...", file=sys.stderr)
            floats = _load_floats(source.name, packed.num_parameters())
            floats = {name: model.to(device) for name, model in floats.items()}
            count = arguments.perplexity_tokens or arguments.default_tokens
            figures = language.comparison(packed, floats, tokenizer, count)
            scored = figures.perplexity.packed
            show(f"\n{figures}")

    if arguments.json:
        result = {
            "version": _JSON_VERSION,
            "model": source.name,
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


def _as_stored(model: Any) -> str:
    report = model.quantization_report
    counts = Counter(weight.format or "in float" for weight in report).most_common()
    formats = ", ".join(f"{count} {name}" for name, count in counts)
    return f"{type(model).__name__} of {size_text(report.bytes_after)} (weights: {formats})"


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
        tokens = encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    else:
        tokens = tokenizer(prompt)["input_ids"]
    if not tokens:
        raise Error("the tokenizer made no tokens of the prompt")
    return torch.tensor([tokens])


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
