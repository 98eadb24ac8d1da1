"""An encoder's result, and how it becomes the keys and values that a decoder attends to."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._base.tensors import is_plain, native_matrix
from packmul._native import BatchCache, Precision, Program
from packmul.fusion.calls import is_fusable


@dataclass
class Source:
    states: Tensor
    mask: NDArray[np.bool_] | None

    @staticmethod
    def of(states: Any, mask: Any, batch: int) -> "Source | None":
        """None unless each sequence has its own, with at least one token that is no padding."""
        if not isinstance(states, Tensor) or not is_fusable(states):
            return None
        if len(states) != batch or 0 in states.shape:
            return None
        if mask is None:
            return Source(states, None)
        if not isinstance(mask, Tensor) or not is_plain(mask) or mask.shape != states.shape[:2]:
            return None
        seen = mask.bool().contiguous().numpy()
        return Source(states, seen) if seen.any(1).all() else None

    def pages(self, filler: Program, shape: tuple[int, int], precision: Precision) -> BatchCache:
        """One layer's. Neighbours with the same source, such as beams, share theirs."""
        rows, places = self._distinct
        count, tokens = places[-1] + 1, self.states.shape[1]
        pages = BatchCache(count, *shape, precision)
        batch = count, tokens, 0, [pages], None, None
        nothing, threads = native_matrix(rows[:0]), torch.get_num_threads()
        filler.run([native_matrix(rows)], [batch], nothing, precision, threads)
        return pages.selected(places)

    @cached_property
    def _distinct(self) -> tuple[Tensor, list[int]]:
        """The tokens of each source that differs from the one before, and each sequence's index."""
        states = self.states.detach()
        are_new = [not torch.equal(*pair) for pair in pairwise(states)]
        if not all(are_new):
            states = states[torch.tensor([True, *are_new])]
        return states.flatten(0, 1), list(accumulate(are_new, initial=0))
