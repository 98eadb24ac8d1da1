"""Packs a model's weights one by one, as another library's loader reads them."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor, nn

from packmul import Error, format_info
from packmul._base.errors import printable_errors
from packmul._base.heap import HeapTrimmer
from packmul._base.progress import progress_bar
from packmul.integrations.config import PackmulConfig
from packmul.models import packing
from packmul.models.plan import Decision
from packmul.models.report import QuantizationReport
from packmul.models.slots import Slot


class Packer:
    """For a model on meta. `maybe_tied` wait until the end, which shows whether they are.

    So does a head, for the norm that guides it.
    """

    def __init__(
        self, model: nn.Module, config: PackmulConfig, maybe_tied: Collection[str] = ()
    ) -> None:
        self._recipe = config.recipe()
        self._maybe_tied = maybe_tied
        plan = self._recipe.plan(model, before_loading=True)
        self._recipe.check(plan)
        self._expected = {slot.name: it for it in plan if it.format for slot in it.slots}
        #: The bytes that a value will take, for each weight that is to be packed.
        self.value_bytes = {
            name: format_info(str(it.format)).bits / 8 for name, it in self._expected.items()
        }
        self._arrived: set[str] = set()
        self._heap = HeapTrimmer(32 << 20)
        self._packed: dict[str, Decision] = {}
        weights = sum(it.slots[0].parameter.numel() for it in plan if it.format)
        self._bar = progress_bar("Packing", weights, config.progress)

    def expects(self, name: str) -> bool:
        return name in self._expected

    @printable_errors()
    def receive(self, name: str, values: Tensor) -> Tensor:
        """What to put in the model: a packed parameter, or the values as they are."""
        decision = self._expected.pop(name, None)
        if decision is None or values.shape != decision.slots[0].parameter.shape:
            return values
        self._arrived.add(name)
        if name in self._maybe_tied or len(decision.slots) > 1 or decision.norm:
            return values
        self._heap.count(values.nbytes)
        decision = decision.fitted_to(decision.slots[0].as_matrix(values))
        try:
            packed = decision.pack(decision.slots[0], values)
        except Error as error:
            raise Error(f"cannot pack {name}: {error}") from error
        self._packed[name] = decision
        self._bar.update(values.numel())
        return nn.Parameter(packed, requires_grad=False)

    @printable_errors()
    def finish(self, model: nn.Module) -> QuantizationReport:
        """Packs the weights that waited."""
        decisions, results = [], dict[Slot, nn.Parameter]()
        for decision in self._recipe.plan(model):
            first = decision.slots[0]
            if first.name in self._packed:
                decision = self._packed[first.name]
                results[decision.slots[0]] = model.get_parameter(first.name)
            elif decision.format and self._arrived.isdisjoint(it.name for it in decision.slots):
                decision = Decision(decision.slots, reason="not in the checkpoint, so yet to train")
            elif decision.format:
                for slot, packed in packing.pack(decision).items():
                    setattr(slot.module, slot.attribute, packed)
                    results[slot] = packed
            decisions.append(decision)
        self._bar.update(self._bar.total - self._bar.n)
        self._bar.close()
        self._heap.trim()
        return packing.report(decisions, results)
