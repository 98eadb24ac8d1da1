"""Times unfused language models in q8_0 and q4_k against themselves in bfloat16 and float32.

python benchmarks/models.py
python benchmarks/models.py gpt2 mixtral --threads 2
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import script
import torch
import transformers
from torch import Tensor, nn

import packmul
from packmul.bench.language import english_text
from packmul.bench.table import figure, markdown
from packmul.bench.timing import Contender, race
from packmul.cli import options
from packmul.models.layers import is_supported_layer

FORMATS = ("q8_0", "q4_k")
# Of a whole model, against a float32 one with the same weights. Unrelated outputs are off by 1.4.
WORST_ERROR = 0.2

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    """A float32 model, and for each task how to make the call that is timed."""

    model: nn.Module
    tasks: dict[str, Callable[[Any], Call]]


def forward(**inputs: Tensor) -> Callable[[Any], Call]:
    def prepare(model: Any) -> Call:
        cast = in_dtype(inputs, model.dtype)
        return lambda: model(**cast)[0]

    return prepare


def next_token(**inputs: Tensor) -> Callable[[Any], Call]:
    """One step of decoding, with `inputs` in the cache."""

    def prepare(model: Any) -> Call:
        past = model(**in_dtype(inputs, model.dtype), use_cache=True)
        cache, name, encoded = past.cache, "input_ids", {}
        if model.config.is_encoder_decoder:
            name, encoded = (
                "decoder_input_ids",
                {"encoder_outputs": (past.encoder_last_hidden_state,)},
            )
        step = {name: inputs[name][:, -1:], **encoded}

        def call() -> Tensor:
            logits = model(**step, cache=cache, use_cache=True).logits
            cache.crop(-1)
            return logits

        return call

    return prepare


def in_dtype(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def pretrained(name: str) -> Any:
    return packmul.from_pretrained(name, dtype=torch.float32)


def prose(name: str, rows: int, length: int) -> Tensor:
    tokens = packmul.load_tokenizer(name)(english_text()[: 8 * rows * length], verbose=False)
    return torch.tensor(tokens.input_ids[: rows * length]).view(rows, length)


def gpt2() -> Workload:
    name = "openai-community/gpt2"
    inputs = {"input_ids": prose(name, 1, 64)}
    tasks = {"64 tokens": forward(**inputs), "next token": next_token(**inputs)}
    return Workload(pretrained(name), tasks)


def flan_t5() -> Workload:
    name = "google/flan-t5-small"
    source, target = prose(name, 1, 160).split([128, 32], dim=1)
    inputs = {"input_ids": source, "decoder_input_ids": target}
    tasks = {"128 + 32 tokens": forward(**inputs), "next token": next_token(**inputs)}
    return Workload(pretrained(name), tasks)


def mixtral() -> Workload:
    config = transformers.MixtralConfig(
        vocab_size=8000,
        hidden_size=768,
        intermediate_size=2560,
        num_hidden_layers=2,
        num_attention_heads=12,
        num_key_value_heads=3,
    )
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, 128))}
    tasks = {"128 tokens": forward(**inputs), "next token": next_token(**inputs)}
    model = transformers.MixtralForCausalLM(config)
    for layer in model.model.layers:
        # An untrained router is always near a tie, where any rounding swaps half of the result.
        layer.mlp.gate.weight.data *= 8
    return Workload(model, tasks)


WORKLOADS = {make.__name__: make for make in (gpt2, flan_t5, mixtral)}


def linear_share(model: nn.Module, call: Call) -> float:
    """The part of the call's time that the layers with a packable product take."""
    marks: list[float] = []
    hooks = []
    for layer in model.modules():
        if is_supported_layer(layer) and not isinstance(layer, nn.Embedding):
            for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
                hooks.append(register(lambda *_: marks.append(time.perf_counter())))
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.3:
        call()
    for hook in hooks:
        hook.remove()
    return (sum(marks[1::2]) - sum(marks[::2])) / elapsed


def error(actual: Tensor, expected: Tensor) -> float:
    """Of rows less their means: a constant added to all logits would flatter it."""
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def rows(name: str, seconds: float) -> Iterator[list[str]]:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    models = {"f32": workload.model.eval(), "bf16": copy.deepcopy(workload.model).bfloat16()}
    for format in FORMATS:
        models[format] = copy.deepcopy(workload.model)
        packmul.quantize_model(models[format], format, pure=True, fuse=False, progress=False)
    twins = dict.fromkeys(models, workload.model)
    for format in FORMATS:
        twins[format] = copy.deepcopy(workload.model)
        twins[format].load_state_dict(models[format].state_dict())

    for task, prepare in workload.tasks.items():
        with torch.inference_mode():
            calls = {kind: prepare(model) for kind, model in models.items()}
            expected = calls["f32"]()
            contenders = [
                Contender(kind, call, prepare(twins[kind])(), WORST_ERROR)
                for kind, call in calls.items()
            ]
            timings = race(contenders, seconds)
            errors = [error(calls[kind](), expected) for kind in FORMATS]
            shares = [linear_share(models[kind], calls[kind]) for kind in ("f32", "q4_k")]
        times = {kind: timing.seconds for kind, timing in timings.items()}
        yield [
            name,
            task,
            " / ".join(f"{share:.0%}" for share in shares),
            *(figure(1000 * times[kind]) for kind in ("bf16", "f32", *FORMATS)),
            *(" / ".join(f"{times[p] / times[f]:.2f}" for f in FORMATS) for p in ("bf16", "f32")),
            " / ".join(f"{value:.1%}" for value in errors),
        ]


def measure(arguments: argparse.Namespace) -> None:
    script.start(arguments)
    transformers.logging.disable_progress_bar()
    headings = ["model", "input", "in linear layers, f32 / q4_k"]
    headings += [f"{kind} ms" for kind in ("bf16", "f32", *FORMATS)]
    headings += [f"{it}, {' / '.join(FORMATS)}" for it in ("x bf16", "x f32", "error")]
    found = (row for name in arguments.models or WORKLOADS for row in rows(name, arguments.seconds))
    print()
    for line in markdown(headings, found):
        print(line, flush=True)


if __name__ == "__main__":
    parser, names = script.parser(__doc__), f"any of {', '.join(WORKLOADS)}"
    known = options.expecting(names, str, WORKLOADS.__contains__)
    parser.add_argument("models", nargs="*", type=known, help=f"{names}; by default all")
    script.add_timing(parser, seconds=1.0)
    sys.exit(script.run(parser, None, measure))
