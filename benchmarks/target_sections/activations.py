"""Activations recorded from a language model, outliers and all, against Gaussian ones."""

import dataclasses
import math
from argparse import Namespace
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch

from packmul import Error
from packmul.bench.grid import Cell, Grid
from packmul.bench.timing import Contender
from packmul.bench.weights import Weight, gaussian
from target_sections.section import case

# k_proj and v_proj have q_proj's input, and up_proj has gate_proj's.
_KINDS = ("q_proj", "o_proj", "gate_proj", "down_proj")
_TOKENS = 512
_CALLS_OF_ROWS = {1: 16, 8: 4, 32: 2, 512: 1}
_GAUSSIAN = "Gaussian"
# The error contract sets no bound on one real layer, so this one only catches wrong results.
_TOLERANCE = 0.05


def against_gaussian(grid: Grid, options: Namespace) -> Iterator[Cell]:
    recorded = _choose_layers(_record(options.recorded_model))
    inputs = {name: _widen(x, grid.shape[1]) for name, x in recorded.items()}
    inputs[_GAUSSIAN] = gaussian(_TOKENS, grid.shape[1])
    for weight in map(grid.packed, options.formats):
        for rows, calls in _CALLS_OF_ROWS.items():
            contenders = [_contender(name, weight, x, rows, calls) for name, x in inputs.items()]
            cell = grid.measure(weight, inputs[_GAUSSIAN][:rows], contenders)
            layers = sorted(recorded, key=cell.seconds)
            for kind, place, most in ("median", len(layers) // 2, None), ("slowest", -1, 1.2):
                name = f"Recorded, {kind} ({layers[place].removeprefix('model.layers.')})"
                yield case(cell, name, _GAUSSIAN, most, ours=layers[place])


def _record(model_name: str) -> dict[str, torch.Tensor]:
    """The input of each projection, by the layer's name, with a row for each token."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    names = {module: name for name, module in model.named_modules() if name.endswith(_KINDS)}
    if not names:
        raise Error(f"{model_name} has no layer named {' or '.join(_KINDS)}")
    recorded = {}

    def keep_input(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        recorded[names[module]] = arguments[0][0].clone()

    for module in names:
        module.register_forward_pre_hook(keep_input)
    text = " ".join(topics["objects"].split() + topics["execmodel"].split())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=_TOKENS)
    with torch.no_grad():
        model(tokens.input_ids, logits_to_keep=1)
    return recorded


def _choose_layers(recorded: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    chosen = []
    for kind in _KINDS:
        if names := [name for name in recorded if name.endswith(kind)]:
            chosen.append(names[len(names) // 2])
            chosen.append(max(names, key=lambda name: _peakedness(recorded[name])))
    return {name: recorded[name] for name in chosen}


def _peakedness(x: torch.Tensor) -> float:
    """How far a token's largest magnitude stands above its mean one, over all tokens."""
    return float((x.abs().amax(dim=1) / x.abs().mean(dim=1)).mean())


def _widen(x: torch.Tensor, columns: int) -> torch.Tensor:
    """Repeats each row, which keeps its share of outliers and the channels that they are in."""
    return x.repeat(1, math.ceil(columns / x.shape[1]))[:, :columns].contiguous()


def _contender(name: str, weight: Weight, x: torch.Tensor, rows: int, calls: int) -> Contender:
    """Calls on tokens from all over the text, timed together so that a slow one counts."""
    parts = [weight.product(name, part[-rows:], tolerance=_TOLERANCE) for part in x.chunk(calls)]
    return dataclasses.replace(
        parts[0],
        run=lambda: [part.run() for part in parts],
        reference=torch.cat([part.reference for part in parts]),
        values=lambda results: torch.cat(list(map(parts[0].values, results))),
        products=calls,
    )
