"""Replaces a model's weights with packed ones: all of them, or on any failure none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor, nn

from packmul import Error
from packmul._base.progress import progress_bar
from packmul.checkpoints.resuming import mark_packed
from packmul.models.plan import Decision, Recipe
from packmul.models.report import QuantizationReport
from packmul.models.slots import Slot, stored_bytes


class Guidance(Protocol):
    """What calibration found for one weight."""

    def pack(self, decision: Decision, matrix: Tensor) -> Tensor: ...


Work = Iterable[tuple[Decision, Guidance | None]]
Calibrate = Callable[[list[Decision]], Work]


class Interrupted(Error, KeyboardInterrupt):
    """Ctrl-C while packing. Handlers of either base class catch it."""


def apply_recipe(
    model: nn.Module, recipe: Recipe, calibrate: Calibrate | None = None, *, progress: bool
) -> QuantizationReport:
    decisions = {decision.slots[0]: decision for decision in recipe.plan(model)}
    chosen = [decision for decision in decisions.values() if decision.format is not None]
    recipe.check(chosen)
    replacements: dict[Slot, nn.Parameter] = {}
    work: Work = ((decision, None) for decision in chosen)
    try:
        if calibrate is not None:
            work = calibrate(chosen)
        weights = sum(decision.slots[0].parameter.numel() for decision in chosen)
        with progress_bar("Packing", weights, progress) as bar:
            for decision, guidance in work:
                decisions[decision.slots[0]] = decision
                replacements |= pack(decision, guidance)
                bar.update(decision.slots[0].parameter.numel())
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted("interrupted; the model is unchanged") from None
    outcome = report(list(decisions.values()), replacements)
    _install(replacements)
    mark_packed(model)
    return outcome


@contextmanager
def _naming(slot: Slot) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted at {slot.name}; the model is unchanged") from None
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise Error(f"cannot pack {slot.name} (the model is unchanged): {cause}") from error


def pack(decision: Decision, guidance: Guidance | None = None) -> dict[Slot, nn.Parameter]:
    """The parameter for each of its slots, which share their values."""
    first, *_ = slots = decision.slots
    with _naming(first):
        if guidance is None:
            packed = first.as_matrix(decision.pack(first, first.parameter.detach()))
        else:
            packed = guidance.pack(decision, first.matrix)
    by_orientation = {
        slot.transposed: nn.Parameter(slot.from_matrix(packed), requires_grad=False)
        for slot in slots
    }
    return {slot: by_orientation[slot.transposed] for slot in slots}


def _install(replacements: dict[Slot, nn.Parameter]) -> None:
    try:
        for slot, parameter in replacements.items():
            with _naming(slot):
                setattr(slot.module, slot.attribute, parameter)
    except BaseException:
        for slot in replacements:
            slot.restore()
        raise


def report(decisions: list[Decision], replacements: dict[Slot, nn.Parameter]) -> QuantizationReport:
    weights, vectors = [], []
    for decision in decisions:
        first = decision.slots[0]
        if first.is_vector:
            vectors.append(first.parameter)
            continue
        result = replacements.get(first, first.parameter)
        before = stored_bytes(first.parameter)
        weights.append(decision.report(result, before))
    return QuantizationReport.of(weights, vectors)
