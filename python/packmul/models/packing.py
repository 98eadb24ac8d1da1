"""A model as the sink: its weights are replaced with packed ones, at once or as they are loaded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from packmul import PackedTensor, format_info
from packmul._base.errors import printable_errors
from packmul._base.heap import HeapTrimmer
from packmul._base.progress import progress_bar
from packmul._base.tensors import DTYPES
from packmul.checkpoints.resuming import mark_packed
from packmul.models.parameters import Interrupted, ModelTensor, format_of, plan_model
from packmul.models.plan import Decision, ModelRecipe
from packmul.models.report import QuantizationReport
from packmul.models.slots import Slot, find_tied_slots, install, stored_bytes

Plan = list[Decision[ModelTensor]]


def apply_recipe(
    model: nn.Module,
    recipe: ModelRecipe,
    calibrate: Callable[[Plan], Plan] | None = None,
    *,
    progress: bool,
) -> QuantizationReport:
    """Replaces all of the weights, or on any failure none."""
    decisions = plan_model(model, recipe)
    recipe.check(decisions)
    if recipe.importance:
        recipe.check_importance(decisions)
    chosen, results = [it for it in decisions if it.format], dict[Slot, Tensor]()
    try:
        chosen = chosen if calibrate is None else calibrate(chosen)
        left = sum(it.tensor.size for it in chosen if it.packed is None)
        with progress_bar("Packing", left, progress) as bar:
            for decision in chosen:
                results |= _packed(decision)
                bar.update(decision.tensor.size if decision.packed is None else 0)
    except KeyboardInterrupt as error:
        raise Interrupted(f"{str(error) or 'interrupted'}; the model is unchanged") from None
    install(results)
    mark_packed(model)
    final = {it.tensor.name: it for it in (*decisions, *chosen)}
    return _report(final.values(), results)


class Packer:
    """Packs the weights of a model on meta one by one, as another library's loader reads them.

    `maybe_tied` wait until the end, which shows whether they are. So does a head, for its norm.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: ModelRecipe,
        maybe_tied: Collection[str] = (),
        *,
        progress: bool,
    ) -> None:
        self._recipe, self._maybe_tied = recipe, maybe_tied
        plan = [it for it in plan_model(model, recipe, before_loading=True) if it.format]
        recipe.check(plan)
        self._expected = {slot.name: it for it in plan for slot in it.tensor.slots}
        #: The bytes that a value will take, for each weight that is to be packed.
        self.value_bytes = {
            name: format_info(str(it.format)).bits / 8 for name, it in self._expected.items()
        }
        self._arrived: set[str] = set()
        self._heap = HeapTrimmer(32 << 20)
        self._done: dict[str, Decision[ModelTensor]] = {}
        self._bar = progress_bar("Packing", sum(it.tensor.size for it in plan), progress)

    def expects(self, name: str) -> bool:
        return name in self._expected

    @printable_errors()
    def receive(self, name: str, values: Tensor) -> Tensor:
        """What to put in the model: a packed parameter, or the values as they are."""
        planned = self._expected.pop(name, None)
        if planned is None or values.shape != planned.tensor.own_shape:
            return values
        self._arrived.add(name)
        tensor = planned.tensor
        if name in self._maybe_tied or len(tensor.slots) > 1 or planned.norm:
            return values
        self._heap.count(values.nbytes)
        decision = self._recipe.fitted(replace(planned, tensor=tensor.holding(values, tensor.slot)))
        self._recipe.check([decision])
        self._done[name] = replace(decision, tensor=tensor)  # which lets go of the values
        self._bar.update(values.numel())
        return _packed(decision)[tensor.slot]

    @printable_errors()
    def finish(self, model: nn.Module) -> QuantizationReport:
        """Packs the weights that waited."""
        decisions, results = [], dict[Slot, Tensor]()
        for decision in plan_model(model, self._recipe):
            tensor = decision.tensor
            if tensor.name in self._done:
                decision = self._done[tensor.name]
                results[decision.tensor.slot] = tensor.values
            elif decision.format and self._arrived.isdisjoint(it.name for it in tensor.slots):
                decision = Decision(tensor, reason="not in the checkpoint, so yet to train")
            elif decision.format:
                self._recipe.check([decision])
                install(packed := _packed(decision))
                results |= packed
            decisions.append(decision)
        self._bar.update(self._bar.total - self._bar.n)
        self._bar.close()
        self._heap.trim()
        return _report(decisions, results)


class Repacker:
    """Sees a quantized file's tensors on their way into a model, and packs those in more bits."""

    def __init__(self, model: nn.Module, recipe: ModelRecipe | None) -> None:
        plan = [] if recipe is None else plan_model(model, recipe, before_loading=True)
        self._model, self._recipe = model, recipe
        self._planned = {slot.name: it for it in plan for slot in it.tensor.slots}
        self._done: dict[str, Decision[ModelTensor]] = {}

    def __call__(self, value: Tensor, slot: Slot) -> Tensor:
        decision = self._planned.get(slot.name) or Decision(ModelTensor.of([slot]))
        tensor = replace(decision.tensor, nbytes=stored_bytes(value), format=format_of(value))
        if self._recipe is not None and decision.format:
            values = value if value.dtype in DTYPES else value.float()
            decision = self._recipe.fitted(replace(decision, tensor=tensor.holding(values, slot)))
            if not decision.is_changed:
                decision = replace(decision, format=None)
            elif format_info(str(decision.format)).bits >= format_info(tensor.format).bits:
                decision = Decision(tensor, reason=f"{decision.format} would not be smaller")
            self._recipe.check([decision])
        self._done[slot.name] = replace(decision, tensor=tensor)
        if decision.format is None or decision.norm:  # a head waits for the norm that guides it
            return value
        return slot.from_matrix(decision.pack(decision.tensor.whole()))

    def finish(self) -> QuantizationReport:
        """Packs what waited. Sizes before are those in the file."""
        decisions, results = [], dict[Slot, Tensor]()
        for slots in find_tied_slots(self._model):
            decision = next(self._done[it.name] for it in slots if it.name in self._done)
            stored = decision.tensor
            tensor = replace(ModelTensor.of(slots), format=stored.format, nbytes=stored.nbytes)
            decision = replace(decision, tensor=tensor)
            if decision.format and decision.norm:
                install(packed := _packed(decision.guided_by_norm(self._model.get_parameter)))
                results |= packed
            elif decision.reason is None and not isinstance(tensor.values, PackedTensor):
                decision = replace(decision, reason=tensor.barrier or "not quantized in the file")
            decisions.append(decision)
        return _report(decisions, results)


def _packed(decision: Decision[ModelTensor]) -> dict[Slot, Tensor]:
    """The parameter for each of its slots, which share their values."""
    tensor = decision.tensor
    with tensor.naming():
        packed = decision.pack(tensor.whole()) if decision.packed is None else decision.packed
    by_orientation = {
        slot.transposed: nn.Parameter(slot.from_matrix(packed), requires_grad=False)
        for slot in tensor.slots
    }
    return {slot: by_orientation[slot.transposed] for slot in tensor.slots}


def _report(
    decisions: Iterable[Decision[ModelTensor]], results: Mapping[Slot, Tensor]
) -> QuantizationReport:
    reports = []
    for decision in decisions:
        result = results.get(decision.tensor.slot, decision.tensor.values)
        format = format_of(result) if isinstance(result, PackedTensor) else None
        reports.append(decision.report(decision.tensor.name, format, stored_bytes(result)))
    report: QuantizationReport = QuantizationReport.of(reports)
    return report
