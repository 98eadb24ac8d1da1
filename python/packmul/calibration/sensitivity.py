"""Measures how much an error in each weight moves the model's output.

The gradient of a random projection of the output has, as its mean square, the output's squared
change for each unit of squared error. So one backward pass measures all weights at once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from packmul import Error, quantize
from packmul._base.internals import tree_leaves
from packmul._base.progress import progress_bar
from packmul.calibration.batches import Batch, evaluating
from packmul.models.slots import Slot

_MOST_BATCHES = 8
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class Sensitivity:
    """A weight's squared gradients, summed along its rows and along its columns."""

    rows: Tensor
    columns: Tensor

    def effects(
        self, matrix: Tensor, formats: Sequence[str], importance: Tensor | None
    ) -> dict[str, float]:
        """What rounding to each format does to the output, judged on the rows that matter most."""
        odds = self.rows.flatten().double() + torch.finfo(torch.float32).tiny
        points = (torch.arange(_SAMPLE_ROWS) + 0.5) / _SAMPLE_ROWS * odds.sum()
        chosen = torch.searchsorted(odds.cumsum(0), points.double())
        rows = matrix[torch.unravel_index(chosen, matrix.shape[:-1])].float().cpu()
        changes = (quantize(rows, it, importance=importance).dequantize() - rows for it in formats)
        errors = (float(change.square().mean(0).double() @ self.columns) for change in changes)
        return dict(zip(formats, errors, strict=True))


def measure_sensitivities(
    model: nn.Module, slots: Sequence[Slot], batches: Sequence[Batch], *, progress: bool
) -> dict[str, Sensitivity]:
    """By the slots' names. A weight that the output does not depend on gets zeros."""
    found = {
        slot.name: Sensitivity(
            torch.zeros(slot.matrix.shape[:-1], dtype=torch.float64),
            torch.zeros(slot.matrix.shape[-1], dtype=torch.float64),
        )
        for slot in slots
    }
    spread = batches[:: -(-len(batches) // _MOST_BATCHES)]
    generator = torch.Generator().manual_seed(0)
    shown = progress_bar("Ranking", len(spread), progress, "batches")
    with evaluating(model, gradients=True), ExitStack() as undo, shown:
        weights = [slot.parameter for slot in slots]
        for slot, weight in zip(slots, weights, strict=True):
            undo.callback(setattr, weight, "grad", weight.grad)
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_().grad = None
            reduce = partial(_reduce, slot, found[slot.name])
            undo.enter_context(weight.register_post_accumulate_grad_hook(reduce))
        for batch in spread:
            try:
                output, direction = _probe(batch.run(model), generator)
                output.backward(direction, inputs=weights)
            except RuntimeError as error:
                raise Error(f"bits needs gradients of the model's output: {error}") from error
            shown.update()
    for name, sensitivity in found.items():
        if not sensitivity.columns.isfinite().all():
            raise Error(f"calibration gives {name} gradients that are NaN or infinite")
    return found


def _reduce(slot: Slot, sums: Sensitivity, weight: Tensor) -> None:
    """Frees each gradient at once: together they are as large as the model."""
    assert weight.grad is not None
    squares, weight.grad = slot.as_matrix(weight.grad.to_dense()).float().square(), None
    sums.rows.add_(squares.sum(-1).cpu())
    sums.columns.add_(squares.sum(-2).reshape(-1, squares.shape[-1]).sum(0).cpu())


def _probe(result: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """An output, and a random direction whose covariance says which of its changes count."""
    logits = result.get("logits") if isinstance(result, Mapping) else None
    leaves = [logits] if isinstance(logits, Tensor) else tree_leaves(result)
    output = next((it for it in leaves if isinstance(it, Tensor) and it.requires_grad), None)
    if output is None:
        raise Error("bits needs gradients of the model's output, but it returns no tensor with one")
    noise = torch.randn(output.shape, generator=generator).to(output.device)
    if isinstance(logits, Tensor) and output.shape[-1] > 1:
        # With the softmax's Fisher information as the covariance, the change is KL divergence.
        probabilities = output.detach().float().softmax(-1)
        noise *= probabilities.sqrt()
        noise -= probabilities * noise.sum(-1, keepdim=True)
    return output, noise.to(output.dtype)
