"""Trains one small transformer in bf16, mxfp8 and mxfp4, and plots the losses.

    python examples/train_low_precision.py --plot losses.png

The text is Python's language reference, byte by byte. Every run has the same first weights and the
same batches. Needs `pip install 'packmul[plot]'`.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import packmul
from packmul.training import Recipe

RECIPES = {
    "bf16": None,
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    # With four bits, clipping and rounding to nearest would bias the gradients.
    "mxfp4": Recipe("mxfp4", "mxfp4", "mxfp4", scale_rule="ceil", stochastic="gradient"),
}
CONTEXT, BATCH, HEAD_WIDTH = 64, 16, 32
EVALUATIONS = 10


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        nn.init.normal_(self.bytes.weight, std=0.1)
        self.places = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.bytes(windows[:, :-1]) + self.places))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Losses(NamedTuple):
    training: list[float]
    held_out: dict[int, float]


def load_texts() -> tuple[Tensor, Tensor]:
    """The bytes to train on, and every twentieth paragraph. No paragraph is in them twice."""
    parts = list(dict.fromkeys(it for name in sorted(topics) for it in topics[name].split("\n\n")))
    held_out = parts[::20]
    del parts[::20]
    training, testing = (torch.tensor(list("\n\n".join(it).encode())) for it in (parts, held_out))
    return training, testing


def train(name: str, options: argparse.Namespace) -> Losses:
    text, held_out = load_texts()
    windows = text.unfold(0, CONTEXT + 1, 1)
    held_out = held_out.unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.Generator().manual_seed(options.seed)
    torch.manual_seed(options.seed)
    model = Transformer(options.width, options.layers)
    if (recipe := RECIPES[name]) is not None:
        packmul.prepare_training(model.blocks, recipe)

    def rate(step: int) -> float:
        return min((step + 1) / 30, (1 + math.cos(math.pi * step / options.steps)) / 2)

    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    evaluations = {math.ceil(options.steps * (i + 1) / EVALUATIONS) for i in range(EVALUATIONS)}
    losses = Losses([], {})
    for step in range(1, options.steps + 1):
        loss = model(windows[torch.randint(len(windows), (BATCH,), generator=order)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.training.append(loss.item())
        if step in evaluations:
            with torch.no_grad():
                losses.held_out[step] = model.eval()(held_out).item()
            model.train()
            print(f"{name} step {step}: held-out loss {losses.held_out[step]:.4f}", file=sys.stderr)
    return losses


def plot(results: dict[str, Losses], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    baseline = results["bf16"].held_out
    for (name, losses), style in zip(results.items(), ("-", "--", "-"), strict=True):
        steps = len(losses.training)
        span = math.ceil(steps / 30)
        means = torch.tensor(losses.training).unfold(0, span, 1).mean(1)
        left.plot(range(span, steps + 1), means, style, label=name)
        excess = [loss / baseline[step] - 1 for step, loss in losses.held_out.items()]
        right.plot(list(baseline), excess, style, marker=".")
    left.set(xlabel="step", ylabel="nats a byte", title="Training loss, running mean")
    right.set(xlabel="step", title="Held-out loss above bf16's")
    right.yaxis.set_major_formatter("{x:.1%}")
    left.legend(frameon=False)
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="losses.png", help="a .png, .svg or .pdf")
    options = parser.parse_args()
    if min(options.steps, options.width, options.layers) < 1 or options.width % HEAD_WIDTH:
        parser.error(f"the sizes must be positive, and --width a multiple of {HEAD_WIDTH}")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error("--plot must be a .png, .svg or .pdf in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    results = {name: train(name, options) for name in RECIPES}
    last = {name: losses.held_out[options.steps] for name, losses in results.items()}
    print("recipe  held-out loss  against bf16")
    for name, loss in last.items():
        print(f"{name:<8}{loss:>13.4f}{loss / last['bf16'] - 1:>+14.2%}")
    plot(results, options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
