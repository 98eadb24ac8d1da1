"""Refines a plan by running the float model, for `quantize_model` and `convert` alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

from torch import Tensor, nn

from packmul._base.errors import printable_errors
from packmul._base.progress import progress_bar
from packmul.calibration.batches import Batch, checked_batches
from packmul.calibration.budget import Budget, has_candidates, measure_sensitivities, packed_bytes
from packmul.calibration.methods import Method, is_rounded
from packmul.calibration.passes import Survey
from packmul.calibration.statistics import NOT_A_PRODUCT, UNREACHED, Statistics
from packmul.calibration.watching import watched
from packmul.models.plan import Decision, T
from packmul.models.slots import Slot, check_is_module, find_tied_slots, is_table


@printable_errors()
def measure_importance(
    model: nn.Module, calibration: Iterable[Any], *, progress: bool = True
) -> dict[str, Tensor]:
    """The mean square of each input channel, for every float weight that the batches reach.

    The result suits `quantize_model(importance=)` and `save_importance`.
    """
    check_is_module("measure_importance", model)
    weights = float_weights(model)
    matrices = {name: watched(slots[0]) for name, slots in weights.items()}
    survey = Survey(model, matrices, checked_batches(calibration, model), progress=progress)
    statistics = survey.channel_statistics()
    return {name: _importance(found, weights[name]) for name, found in statistics.items()}


def float_weights(model: nn.Module) -> dict[str, list[Slot]]:
    return {slots[0].name: slots for slots in find_tied_slots(model) if not slots[0].obstacle()}


class Calibration(Generic[T]):
    """Each tensor's `slots` say which weight of the model it is. A scale rides on its weight."""

    is_for_gguf = False

    def __init__(
        self, model: nn.Module, batches: Sequence[Batch], method: Method, *, progress: bool
    ) -> None:
        self._model, self._batches, self._method, self._progress = model, batches, method, progress
        self._decisions: dict[str, Decision[T]] = {}
        #: The statistics and the scale of each tensor that is about to be packed.
        self._waiting: dict[str, tuple[Statistics, Tensor | None]] = {}
        #: By the tensors' names, once it has run.
        self.importance: dict[str, Tensor] = {}

    def run(self, plan: Iterable[Decision[T]], bits: float | None) -> list[Decision[T]]:
        """Gives each decision its importance, and packs the tensors that need more than that."""
        self._decisions = {decision.tensor.name: decision for decision in plan}
        budget = None if bits is None else self._budget(bits)
        firsts = (it.tensor.slots[0] for it in self._decisions.values() if it.tensor.slots)
        matrices = {slot.name: watched(slot) for slot in firsts}
        survey = Survey(self._model, matrices, self._batches, progress=self._progress)
        statistics = survey.channel_statistics()
        if budget is not None and budget.sizes:
            self._spend(budget, statistics)
        self._give_importance(statistics)
        if self._method.scaling or self._method.feeds_back:
            self._pack_all(survey)
        return list(self._decisions.values())

    def _change(self, name: str, **changes: Any) -> None:
        self._decisions[name] = replace(self._decisions[name], **changes)

    def _budget(self, bits: float) -> Budget:
        shapes, values, size = {}, 0, 0.0
        for name, decision in self._decisions.items():
            tensor, is_open = decision.tensor, decision.format and not decision.is_named
            if is_open and tensor.slots and has_candidates((shape := _stored_shape(decision))[1]):
                shapes[name] = shape
            else:
                values, size = values + tensor.size, size + self._bytes_of(decision)
        return Budget(bits, self._method, shapes, values, size, for_gguf=self.is_for_gguf)

    def _bytes_of(self, decision: Decision[T]) -> float:
        return packed_bytes(_stored_shape(decision), str(decision.format))

    def _spend(self, budget: Budget, statistics: Mapping[str, Statistics]) -> None:
        weights = {name: self._decisions[name].tensor.slots for name in budget.sizes}
        firsts = list({slots[0].name: slots[0] for slots in weights.values()}.values())
        found = measure_sensitivities(self._model, firsts, self._batches, progress=self._progress)
        effects = {}
        for name, slots in weights.items():
            first, known = slots[0], statistics.get(slots[0].name)
            importance = None if known is None else _importance(known.pooled(), slots)
            effects[name] = found[first.name].effects(first.rows, budget.sizes[name], importance)
        for name, format in budget.spend(effects).items():
            self._decisions[name] = self._decisions[name].in_format(format).fitted(may_grow=False)

    def _give_importance(self, statistics: Mapping[str, Statistics]) -> None:
        for name, decision in self._decisions.items():
            slots = decision.tensor.slots
            notes: tuple[str, ...] = (UNREACHED if slots else NOT_A_PRODUCT,)
            if slots and (found := statistics.get(slots[0].name)):
                self.importance[name], notes = _importance(found, slots), found.notes
            elif slots and all(isinstance(slot.module, nn.Embedding) for slot in slots):
                notes = ()  # it multiplies nothing, so there is nothing to miss
            if decision.is_rounded:
                importance = self.importance.get(name, decision.importance)
                self._change(name, importance=importance, notes=notes)

    def _pack_all(self, survey: Survey) -> None:
        """In the model's order, so that each Hessian lives only until its tensors are packed."""
        chosen = {name: it for name, it in self._decisions.items() if self._can_pack(it)}
        names_of, with_hessian = defaultdict(list), set()
        for name, decision in chosen.items():
            names_of[weight := decision.tensor.slots[0].name].append(name)
            if self._method.needs_hessian(str(decision.format)):
                with_hessian.add(weight)
        total = sum(decision.tensor.size for decision in chosen.values())
        with progress_bar("Rounding", total, self._progress) as bar:
            for group, statistics in survey.groups(with_hessian):
                self._admit([name for weight in group for name in names_of[weight]], statistics)
                for name in sorted(self._waiting.keys() - self._held_back()):
                    bar.update(self._pack(name))
            for name in list(self._waiting):
                bar.update(self._pack(name))

    def _can_pack(self, decision: Decision[T]) -> bool:
        is_reached = decision.tensor.name in self.importance
        return is_reached and decision.is_rounded and is_rounded(str(decision.format))

    def _admit(self, names: list[str], statistics: Statistics) -> None:
        """Tensors that multiply the same inputs, and so share a scale."""
        scalable = [name for name in names if not is_table(self._decisions[name].tensor.slots)]
        scale = self._scale_for(scalable, statistics)
        for name in names:
            self._change(name, notes=statistics.notes)
            self._waiting[name] = statistics, scale if name in scalable else None

    def _scale_for(self, names: list[str], statistics: Statistics) -> Tensor | None:
        members = (self._decisions[name] for name in names if self._method.scaling)
        weights = [(decision.tensor.whole(), str(decision.format)) for decision in members]
        return self._method.scale_for(weights, statistics)

    def _held_back(self) -> Collection[str]:
        """The tensors whose values may yet change."""
        return ()

    def _pack(self, name: str) -> int:
        (statistics, scale), decision = self._waiting.pop(name), self._decisions[name]
        tensor, format = decision.tensor, str(decision.format)
        # The sink rounds a fine-tune stochastically, unless a scale moves it off its grid.
        if scale is not None or not decision.is_stochastic:
            with tensor.naming():
                matrix, looked_up = tensor.whole(), is_table(tensor.slots)
                if scale is not None and self.is_for_gguf:  # the layer before has divided by it
                    matrix, statistics, scale = matrix * scale, statistics.divided(scale), None
                packed = self._method.pack(matrix, format, statistics, scale, is_table=looked_up)
            self._change(name, packed=packed)
        return tensor.size


def _stored_shape(decision: Decision[T]) -> tuple[int, int]:
    """A convolution has a row for each filter."""
    length = decision.tensor.row_length_for(str(decision.format))
    return decision.tensor.size // max(1, length), length


def _importance(statistics: Statistics, slots: Sequence[Slot]) -> Tensor:
    return (statistics.with_lookups() if is_table(slots) else statistics).importance
