"""How `quantize_model` prunes the weights that it packs in sparse_int8."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from packmul.sparse import checked_block, checked_sparsity, sparsify

SPARSE = "sparse_int8"


class Pruning:
    def __init__(self, sparsity: float | None = None, block: Sequence[int] | None = None) -> None:
        self.sparsity = checked_sparsity(sparsity)
        self.block = checked_block((1, 4) if block is None else block)
        self.has_block = block is not None

    @property
    def is_asked_for(self) -> bool:
        return self.sparsity > 0

    def apply(self, matrix: Tensor, importance: Tensor | None) -> Tensor:
        # A stack's blocks are ranked together, by one importance.
        if matrix.dim() == 3 and isinstance(importance, Tensor) and importance.dim() == 2:
            importance = importance.mean(0)
        return sparsify(matrix, self.block, self.sparsity, importance=importance)
