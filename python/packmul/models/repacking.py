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
        self._model = model
        self._decisions = {slot.name: d for d in decisions for slot in d.slots}
        self._outcomes: dict[str, tuple[Decision, int]] = {}

    def __call__(self, value: Tensor, slot: Slot) -> Tensor:
        decision = self._decisions.get(slot.name, Decision([slot]))
        stored = _format_of(value)
        if decision.format == stored:
            decision = replace(decision, format=None)
        elif decision.format and format_info(decision.format).bits >= format_info(stored).bits:
            decision = Decision([slot], reason=f"{decision.format} would not be smaller")
        self._outcomes[slot.name] = decision, stored_bytes(value)
        if decision.format is None:
            return value
        matrix = value if isinstance(value, PackedTensor) or stored != "f32" else value.float()
        return decision.pack(slot, matrix)

    def report(self) -> QuantizationReport:
        """Sizes before are those in the file."""
        weights, vector_bytes = [], 0
        for slots in find_tied_slots(self._model):
            weight = slots[0].parameter
            if slots[0].is_vector:
                vector_bytes += stored_bytes(weight)
                continue
            decision, size = next(self._outcomes[s.name] for s in slots if s.name in self._outcomes)
            if decision.reason is None and not isinstance(weight, PackedTensor):
                decision = replace(decision, reason="not quantized in the file")
            weights.append(replace(decision, slots=slots).report(weight, size))
        return QuantizationReport(tuple(weights), vector_bytes)


def _format_of(tensor: Tensor) -> str:
    if isinstance(tensor, PackedTensor):
        return tensor._storage.format.name
    return FLOAT_FORMATS.get(tensor.dtype, "f32")
