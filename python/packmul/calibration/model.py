"""Calibration for `quantize_model`, where a scale rides on its weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from packmul._base.errors import printable_errors
from packmul.calibration.batches import checked_batches
from packmul.calibration.budget import Budget, checked_bits, has_candidates, packed_bytes
from packmul.calibration.methods import Method, is_rounded
from packmul.calibration.passes import Survey
from packmul.calibration.rounding import calibrated
from packmul.calibration.scales import choose_scale
from packmul.calibration.sensitivity import measure_sensitivities
from packmul.calibration.statistics import UNREACHED, Statistics
from packmul.models.plan import Decision, is_table
from packmul.models.pruning import SPARSE
from packmul.models.slots import Slot, check_is_module, find_tied_slots


@printable_errors()
def measure_importance(
    model: nn.Module, calibration: Iterable[Any], *, progress: bool = True
) -> dict[str, Tensor]:
    """The mean square of each input channel, for every float weight that the batches reach.

    The result suits `quantize_model(importance=)` and `save_importance`.
    """
    check_is_module("measure_importance", model)
    weights = float_weights(model)
    matrices = {name: slots[0].matrix for name, slots in weights.items()}
    survey = Survey(model, matrices, checked_batches(calibration), progress=progress)
    return {
        name: (found.with_lookups() if is_table(weights[name]) else found).importance
        for name, found in survey.channel_statistics().items()
    }


def float_weights(model: nn.Module) -> dict[str, list[Slot]]:
    return {slots[0].name: slots for slots in find_tied_slots(model) if not slots[0].obstacle()}


def unreached_notes(slots: Sequence[Slot]) -> tuple[str, ...]:
    """An embedding multiplies nothing, so there is nothing to miss."""
    return () if all(isinstance(slot.module, nn.Embedding) for slot in slots) else (UNREACHED,)


@dataclass(frozen=True)
class Guidance:
    """What calibration found for one weight."""

    statistics: Statistics
    method: Method
    scale: Tensor | None

    def pack(self, decision: Decision, matrix: Tensor) -> Tensor:
        format, statistics = str(decision.format), self.statistics
        decision.check_values(matrix)
        if format == SPARSE:
            return decision.pruning.apply(matrix, statistics.importance)
        # A budget may have chosen another format. An input scale moves the weight off any grid.
        settled = replace(decision, is_forced=True).fitted_to(matrix)
        if settled.is_stochastic and self.scale is None:
            first = decision.slots[0]
            return first.as_matrix(settled.pack(first, first.from_matrix(matrix)))
        looked_up = is_table(decision.slots)
        return calibrated(matrix, format, statistics, self.method, self.scale, is_table=looked_up)


class Calibration:
    """What the caller asked for, checked before the model runs."""

    def __init__(self, batches: object, method: str | None, bits: float | None) -> None:
        self._method = Method.named(method)
        self._bits = None if bits is None else checked_bits(bits)
        self._batches = checked_batches(batches)

    def run(
        self, model: nn.Module, decisions: list[Decision], *, progress: bool
    ) -> Iterator[tuple[Decision, Guidance | None]]:
        """Surveys the model. The result yields each decision that has a format, in its final form.

        Hessians are gathered as it advances, and each lives only as long as its guidance.
        """
        by_name = {d.slots[0].name: d for d in decisions if d.format is not None}
        budget = None if self._bits is None else self._budget(self._bits, by_name)
        matrices = {name: decision.slots[0].matrix for name, decision in by_name.items()}
        survey = Survey(model, matrices, self._batches, progress=progress)
        if budget is not None and budget.names:
            weights = {name: by_name[name].slots for name in budget.names}
            formats = choose_formats(budget, model, weights, survey, progress=progress)
            for name, format in formats.items():
                # What the plan found out holds only for the format that it started from.
                by_name[name] = replace(
                    by_name[name],
                    format=format,
                    requested=format,
                    more_bits=None,
                    is_stochastic=False,
                )
        return self._guided(by_name, survey)

    def _budget(self, bits: float, decisions: dict[str, Decision]) -> Budget:
        shapes, values, size = {}, 0, 0.0
        for name, decision in decisions.items():
            shape = decision.slots[0].matrix.shape
            if has_candidates(shape[-1]) and not decision.is_named:
                shapes[name] = shape
            else:
                values += shape.numel()
                size += packed_bytes(shape, str(decision.format))
        return Budget(bits, self._method, shapes, values, size, for_gguf=False)

    def _guided(
        self, left: dict[str, Decision], survey: Survey
    ) -> Iterator[tuple[Decision, Guidance | None]]:
        method = self._method
        with_hessian = {name for name, d in left.items() if method.needs_hessian(str(d.format))}
        for group, statistics in survey.groups(with_hessian):
            members = {name: left.pop(name) for name in group}
            scalable = {
                name: (d.slots[0].matrix, str(d.format))
                for name, d in members.items()
                if is_rounded(str(d.format)) and not is_table(d.slots)
            }
            scale = choose_scale(list(scalable.values()), statistics, method)
            for name, decision in members.items():
                guidance = Guidance(statistics, method, scale if name in scalable else None)
                yield replace(decision, notes=statistics.notes), guidance
        for decision in left.values():
            yield replace(decision, notes=unreached_notes(decision.slots)), None


def choose_formats(
    budget: Budget,
    model: nn.Module,
    weights: dict[str, list[Slot]],
    survey: Survey,
    *,
    progress: bool,
) -> dict[str, str]:
    """`weights` gives the slots behind each of the budget's names."""
    firsts = {slots[0].name: slots[0] for slots in weights.values()}
    found = measure_sensitivities(model, list(firsts.values()), survey.batches, progress=progress)
    statistics, effects = survey.channel_statistics(), {}
    for name, slots in weights.items():
        first, importance = slots[0], None
        if known := statistics.get(first.name):
            importance = (known.with_lookups() if is_table(slots) else known.pooled()).importance
        effects[name] = found[first.name].effects(first.matrix, budget.candidates(name), importance)
    return budget.spend(effects)
