"""Large weights whose rows are drawn from a few. To quantize all would outlast the timing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench.contenders import FAST_TOLERANCE, pack_like, random_weight
from packmul.bench.timing import Contender

_DISTINCT_ROWS = 64
_CHECKED_ROWS = 8


class Repeated:
    """The distinct rows, and which of them each row of the weight is."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self.few = random_weight((_DISTINCT_ROWS, shape[1]))
        generator = torch.Generator().manual_seed(0)
        self.order = torch.randint(_DISTINCT_ROWS, shape[:1], generator=generator)

    @staticmethod
    def checked(rows: int) -> slice:
        return slice(None, None, -(-rows // _CHECKED_ROWS))

    def contender(self, name: str, run: Callable[[], Any], x: Tensor, few: Tensor) -> Contender:
        """All outputs of some rows of x are checked against `few`, the distinct rows' values."""
        checked = self.checked(len(x))
        reference = (x.cpu()[checked].double() @ few.double().T)[:, self.order]
        return Contender(name, run, reference, FAST_TOLERANCE, values=lambda y: y[checked].cpu())


class DrawnWeight:
    """Such a weight in one format: packed, as public bytes, and its distinct rows' values."""

    def __init__(self, source: Repeated, name: str) -> None:
        few = pack_like(source.few, name)
        self.few = few.dequantize()
        is_sparse = packmul.format_info(name).is_sparse
        if is_sparse:
            few = packmul.quantize(self.few, "int8")
        self.blocks = few.to_blocks()[source.order]
        whole = packmul.from_blocks(self.blocks, "int8" if is_sparse else name, source.shape)
        self.packed = packmul.sparsify(whole) if is_sparse else whole
