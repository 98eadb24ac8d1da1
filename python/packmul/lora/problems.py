"""How the LoRA calls say that something is amiss."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from packmul import Error
from packmul._base.text import first_few


class LoraWarning(UserWarning):
    """A LoRA is applied, but may not act as it did in training."""

    __module__ = "packmul"


class Refusals:
    """Gathers what cannot be applied, so that one error tells of every cause."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, name: str, detail: str = "") -> None:
        self._names[cause].append(f"{name!r} ({detail})" if detail else repr(name))

    def check(self) -> None:
        if self._names:
            raise Error("; ".join(f"{cause}: {first_few(it)}" for cause, it in self._names.items()))


def finite_number(what: str, value: Any) -> float:
    is_one_value = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    if is_one_value or isinstance(value, np.generic):
        value = value.item()
    # The bound is float32's, in which scales are applied.
    if not isinstance(value, int | float) or not abs(value) < 3.4e38:
        shown = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else value
        raise Error(f"{what} must be a finite number, not {shown!r}")
    return float(value)
