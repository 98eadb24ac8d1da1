"""A tensor as the planner sees it, whether it lies in a file or in a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import NamedTuple

from torch import Tensor

from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.models.slots import Slot
from packmul.quantizers.fine_tunes import FineTune
from packmul.recipe.places import Matrix, Place


def is_quantized(format: str) -> bool:
    return format not in PLAIN_DTYPES


class Use(NamedTuple):
    """One of the layers that read a tensor. A tied one has several."""

    name: str
    spellings: Collection[str]
    """The names by which a pattern may choose it."""
    obstacle: str | None = None
    """Why it keeps the tensor in float, unless a pattern names it."""


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    name: str
    shape: tuple[int, ...]
    """With the rows that blocks run along. `orig_shape` is its own, if that is another."""
    format: str
    nbytes: int
    _: KW_ONLY
    orig_shape: tuple[int, ...] | None = None
    barrier: str | None = None
    """Why it stays as it is, whatever the caller asks for."""
    uses: Sequence[Use] = ()
    matrix: Matrix | None = None
    """The model's weight that it is, or is a part of."""
    place: Place | None = None
    slots: Sequence[Slot] = ()
    """Where a model holds that weight, if one has been built."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape if self.orig_shape is None else self.orig_shape

    @property
    def stored_format(self) -> str:
        return self.format

    @property
    def has_values(self) -> bool:
        return self.size > 0

    def row_length_for(self, format: str) -> int:
        """The length of the rows in which it would be quantized."""
        return self.shape[-1]

    def carried_fine_tune(self, row_length: int) -> FineTune | None:
        """A sample of its delta and adapters, if it has any."""
        return None

    @abstractmethod
    def sample(self, row_length: int) -> Tensor:
        """Some rows from its middle, in float32 and on the CPU."""

    @abstractmethod
    def whole(self) -> Tensor:
        """Its values, in `shape`."""

    @abstractmethod
    def naming(self) -> AbstractContextManager[None]:
        """Adds to an error which tensor it is about."""
