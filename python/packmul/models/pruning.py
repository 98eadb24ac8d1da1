"""How `quantize_model` prunes the weights that it packs in sparse_int8."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from packmul import Error
from packmul.models.patterns import nearest_names
from packmul.models.slots import Slot
from packmul.sparse import checked_block, checked_sparsity, sparsify

SPARSE = "sparse_int8"


class Pruning:
    def __init__(
        self,
        sparsity: float | None = None,
        block: Sequence[int] = (1, 4),
        importance: Mapping[str, Tensor] | None = None,
    ) -> None:
        if importance is not None and not isinstance(importance, Mapping):
            raise Error(
                f"importance must map layers' names to tensors, not {type(importance).__name__}"
            )
        self.sparsity = checked_sparsity(sparsity)
        self.block = checked_block(block)
        self._importance = dict(importance or {})

    @property
    def is_asked_for(self) -> bool:
        return self.sparsity > 0 or bool(self._importance)

    def check_names(self, model: nn.Module) -> None:
        layers = [name for name, _ in model.named_modules(remove_duplicate=False)]
        known = {*layers, *(name for name, _ in model.named_parameters(remove_duplicate=False))}
        for name in self._importance.keys() - known:
            raise Error(f"importance: the model has no {name!r}" + nearest_names(str(name), layers))

    def apply(self, slot: Slot, matrix: Tensor) -> Tensor:
        importance = self._importance.get(slot.name, self._importance.get(slot.layer))
        return sparsify(matrix, self.block, self.sparsity, importance=importance)
