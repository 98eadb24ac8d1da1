"""Spends a size budget where it takes most error out of the model's output."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from packmul import Error, format_info, quantize
from packmul._base.formats import is_codebook
from packmul._base.internals import tree_leaves
from packmul._base.progress import progress_bar
from packmul._native import Format
from packmul.calibration.batches import Batch, evaluating
from packmul.calibration.methods import Method
from packmul.models.slots import Slot

_LONG_BLOCKS = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k"),
    *("iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"),
)
_SHORT_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
# For short blocks under a budget that is less than any of ggml's take. GGUF cannot hold these.
_GROUPED = ("int2_g64", "int2_g32", "int3", "int3_g64", "int3_g32", "int4", "int4_g64")
# From here up, error feedback gains more than a codebook, which cannot take it.
_LEAST_BITS_WITHOUT_CODEBOOKS = 3

_MOST_BATCHES = 8
_SAMPLE_ROWS = 64


def checked_bits(bits: object) -> float:
    if not isinstance(bits, Real) or isinstance(bits, bool) or not 0 < float(bits) < math.inf:
        raise Error(f"bits must be a positive number, such as 3.5, not {bits!r}")
    return float(bits)


class Budget:
    """Checks on creation that it can be met, which takes no calibration."""

    def __init__(
        self,
        bits: float,
        method: Method,
        shapes: Mapping[str, Sequence[int]],
        other_values: int,
        other_bytes: float,
        *,
        for_gguf: bool,
    ) -> None:
        """`shapes` are of the weights whose format is open. The others count towards the mean."""
        values = other_values + sum(math.prod(shape) for shape in shapes.values())
        self._shares = {name: bits * math.prod(shape) / 8 for name, shape in shapes.items()}
        self._spare = bits * values / 8 - other_bytes
        grouped = not for_gguf and bits < format_info(_SHORT_BLOCKS[0]).bits
        #: For each open weight, its bytes in each format that it may get.
        self.sizes = {name: _sizes(shape, grouped=grouped) for name, shape in shapes.items()}
        if (least := _least(self.sizes)) > self._spare:
            needed = math.ceil(800 * (least + other_bytes) / values) / 100
            message = f"bits={bits:g} is too few: this model takes at least {needed:g}"
            if for_gguf and not all(map(_fits_long_blocks, shapes.values())):
                message += (
                    " in a GGUF, which has no small formats for rows that 256 does not divide. "
                    "quantize_model(bits=) has some, and safetensors holds them"
                )
            raise Error(message)
        scalar = {
            name: {
                format: size for format, size in sizes.items() if not is_codebook(Format(format))
            }
            for name, sizes in self.sizes.items()
        }
        has_room = bits >= _LEAST_BITS_WITHOUT_CODEBOOKS and _least(scalar) <= self._spare
        if method.feeds_back and has_room:
            self.sizes = scalar

    def spend(self, effects: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
        """From the smallest formats, takes the step that gains most for a byte while one fits."""
        chosen = {
            name: min((size, effects[name][format], format) for format, size in sizes.items())[2]
            for name, sizes in self.sizes.items()
        }
        spare = self._spare - _least(self.sizes)
        # Of a weight that calibration never reached nothing is known, so it gets the mean.
        for name in (name for name in chosen if not any(effects[name].values())):
            for format, size in self.sizes[name].items():
                cost = size - self.sizes[name][chosen[name]]
                if size <= self._shares[name] and 0 < cost <= spare:
                    chosen[name], spare = format, spare - cost
        steps: list[tuple[float, float, str, str, str]] = []

        def offer(name: str) -> None:
            old, sizes = chosen[name], self.sizes[name]
            for new, size in sizes.items():
                cost, gain = size - sizes[old], effects[name][old] - effects[name][new]
                if cost > 0 and gain >= 0:
                    heapq.heappush(steps, (-gain / cost, cost, name, old, new))

        for name in chosen:
            offer(name)
        while steps:
            _, cost, name, old, new = heapq.heappop(steps)
            if chosen[name] == old and cost <= spare:
                chosen[name], spare = new, spare - cost
                offer(name)
        return chosen


def has_candidates(row_length: int) -> bool:
    return row_length % format_info(_SHORT_BLOCKS[0]).block_values == 0


def packed_bytes(shape: Sequence[int], format: str) -> float:
    info = format_info(format)
    if info.is_grouped:
        return math.prod(shape[:-1]) * info.row_bytes(shape[-1])
    return math.prod(shape) * info.bits / 8


def _fits_long_blocks(shape: Sequence[int]) -> bool:
    return shape[-1] % format_info(_LONG_BLOCKS[0]).block_values == 0


def _sizes(shape: Sequence[int], *, grouped: bool) -> dict[str, float]:
    short = (*_GROUPED, *_SHORT_BLOCKS) if grouped else _SHORT_BLOCKS
    formats = _LONG_BLOCKS if _fits_long_blocks(shape) else short
    return {format: packed_bytes(shape, format) for format in formats}


def _least(sizes: Mapping[str, Mapping[str, float]]) -> float:
    return sum(min(options.values()) for options in sizes.values())


@dataclass(frozen=True)
class Sensitivity:
    """A weight's squared gradients, summed along its rows and along its columns."""

    rows: Tensor
    columns: Tensor

    def effects(
        self, matrix: Tensor, formats: Collection[str], importance: Tensor | None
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
    """How much an error in each weight moves the output; zeros if not at all. By the slots' names.

    The gradient of a random projection of the output has, as its mean square, the output's squared
    change for each unit of squared error. So one backward pass measures all weights at once.
    """
    found = {
        slot.name: Sensitivity(
            torch.zeros(slot.rows.shape[:-1], dtype=torch.float64),
            torch.zeros(slot.rows.shape[-1], dtype=torch.float64),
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
    squares, weight.grad = slot.as_rows(weight.grad.to_dense()).float().square(), None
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
