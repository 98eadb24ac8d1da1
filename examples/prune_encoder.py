"""Prunes a real encoder in blocks, and prints its quality against its speed.

    python examples/prune_encoder.py
    python examples/prune_encoder.py --block 8 1 --sparsities 0.5 0.8

Nothing is trained after pruning, so quality falls long before speed rises. The text is Python's
language reference. Needs `pip install 'packmul[models]'`.
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import packmul

BATCH, TOKENS = 8, 64


def batches_of(tokenizer: Any, count: int) -> list[Tensor]:
    """Different paragraphs, each cut to the same length, so that no padding flatters a result."""
    paragraphs = dict.fromkeys(it for name in sorted(topics) for it in topics[name].split("\n\n"))
    rows = tokenizer(list(paragraphs), truncation=True, max_length=TOKENS).input_ids
    full = torch.tensor([row for row in rows if len(row) == TOKENS])
    order = torch.randperm(len(full), generator=torch.Generator().manual_seed(0))
    return list(full[order[: count * BATCH]].split(BATCH))


def mean_squares(model: nn.Module, batches: list[Tensor]) -> dict[str, Tensor]:
    """Of each input channel of each linear layer."""
    squares: dict[str, list[Tensor]] = defaultdict(list)
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, x, name=name: squares[name].append(x[0].flatten(0, -2).square().mean(0))
        )
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    return {name: torch.stack(some).mean(0) for name, some in squares.items()}


def embed(model: nn.Module, batches: list[Tensor]) -> Tensor:
    """Less their mean, since what all paragraphs share would make any two models look alike."""
    vectors = torch.cat([model(batch).last_hidden_state.mean(1) for batch in batches])
    return nn.functional.normalize(vectors - vectors.mean(0))


def neighbours(vectors: Tensor) -> Tensor:
    return (vectors @ vectors.T).fill_diagonal_(-2).argmax(1)


def variants(
    model: nn.Module, options: argparse.Namespace, importance: dict[str, Tensor]
) -> Iterator[tuple[str, nn.Module]]:
    def packed(format: str, **pruning: Any) -> nn.Module:
        twin = copy.deepcopy(model)
        packmul.quantize_model(twin, format, block=options.block, progress=False, **pruning)
        return twin

    yield "float32", model
    yield "int8", packed("int8")
    for share in options.sparsities:
        yield f"{share:.0%} by weights", packed("sparse_int8", sparsity=share)
        yield (
            f"{share:.0%} calibrated",
            packed("sparse_int8", sparsity=share, importance=importance),
        )


def seconds_each(models: dict[str, nn.Module], batch: Tensor, rounds: int) -> dict[str, float]:
    """The models take turns, so that a noisy machine treats them alike."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model(batch)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(some) for name, some in times.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name or a folder")
    add("--block", type=int, nargs=2, default=(1, 4), metavar=("OUTPUTS", "INPUTS"))
    add("--sparsities", type=float, nargs="+", default=(0.1, 0.3, 0.5, 0.8, 0.9))
    add("--batches", type=int, default=16, help=f"of {BATCH} paragraphs, to judge quality on")
    options = parser.parse_args()
    if options.batches < 1:
        parser.error("--batches must be at least 1")

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32)
    batches = batches_of(
        transformers.AutoTokenizer.from_pretrained(options.model), 4 + options.batches
    )
    calibration, held_out = batches[:4], batches[4:]
    models = dict(variants(model, options, mean_squares(model, calibration)))
    times = seconds_each(models, held_out[0], rounds=options.batches)
    expected = embed(model, held_out)

    print(f"{len(expected)} paragraphs; times are for {BATCH} x {TOKENS} tokens.")
    print("zeros            linear MB      ms  speed-up  cosine  same neighbour")
    for name, it in models.items():
        vectors = embed(it, held_out)
        size = sum(layer.weight.nbytes for layer in it.modules() if isinstance(layer, nn.Linear))
        cosine = (vectors * expected).sum(1).mean()
        same = (neighbours(vectors) == neighbours(expected)).float().mean()
        print(
            f"{name:<16}{size / 1e6:>10.1f}{times[name] * 1e3:>8.1f}"
            f"{times['float32'] / times[name]:>10.2f}{cosine:>8.3f}{same:>16.0%}"
        )


if __name__ == "__main__":
    main()
