"""What `format` means for a GGUF: a weight that the file holds in more bits is quantized to it."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from packmul import PackedTensor, format_info
from packmul._base.tensors import FLOAT_FORMATS
from packmul.models.plan import Decision, Recipe
from packmul.models.report import QuantizationReport
from packmul.models.slots import Slot, find_tied_slots, stored_bytes


class Repacker:
    """Sees each tensor on its way into a model, and reports on them afterwards."""

    def __init__(self, model: nn.Module, recipe: Recipe | None) -> None:
        decisions = [] if recipe is None else recipe.plan(model, before_loading=True)
        self._model, self._recipe = model, recipe
        self._decisions = {slot.name: d for d in decisions for slot in d.slots}
        self._outcomes: dict[str, tuple[Decision, int]] = {}

    def __call__(self, value: Tensor, slot: Slot) -> Tensor:
        decision = self._decisions.get(slot.name, Decision([slot]))
        stored = _format_of(value)
        if decision.format != stored:
            decision = decision.fitted_to(slot.as_matrix(value))
        if decision.format == stored:
            decision = replace(decision, format=None)
        elif decision.format and format_info(decision.format).bits >= format_info(stored).bits:
            decision = Decision([slot], reason=f"{decision.format} would not be smaller")
        self._outcomes[slot.name] = decision, stored_bytes(value)
        if decision.format is None or self._recipe is None:
            return value
        self._recipe.check([decision])
        # A head waits for the norm that guides it.
        return value if decision.norm else _packed(decision, slot, value)

    def report(self) -> QuantizationReport:
        """Packs what waited. Sizes before are those in the file."""
        weights, vectors = [], []
        for slots in find_tied_slots(self._model):
            weight = slots[0].parameter
            if slots[0].is_vector:
                vectors.append(weight)
                continue
            decision, size = next(self._outcomes[s.name] for s in slots if s.name in self._outcomes)
            if decision.format and decision.norm:
                packed = _packed(decision.guided_by_norm(self._model), slots[0], weight.detach())
                weight = nn.Parameter(packed.to(weight.dtype), requires_grad=False)
                for slot in slots:
                    setattr(slot.module, slot.attribute, weight)
            if decision.reason is None and not isinstance(weight, PackedTensor):
                decision = replace(decision, reason="not quantized in the file")
            weights.append(replace(decision, slots=slots).report(weight, size))
        return QuantizationReport.of(weights, vectors)


def _packed(decision: Decision, slot: Slot, value: Tensor) -> Tensor:
    is_as_it_is = isinstance(value, PackedTensor) or _format_of(value) != "f32"
    return decision.pack(slot, value if is_as_it_is else value.float())


def _format_of(tensor: Tensor) -> str:
    if isinstance(tensor, PackedTensor):
        return tensor._storage.format.name
    return FLOAT_FORMATS.get(tensor.dtype, "f32")
