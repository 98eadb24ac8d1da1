"""Steers `Module.to` around a swap that would fail.

It swaps a parameter that has `__tensor_flatten__` for the converted one, and raises while a view, a
graph or a guard of torch.compile refers to the parameter. Any other it converts through `.data`.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from packmul._base.internals import use_count

_MARK = "_avoids_swap"


def avoid_failing_swap(parameter: Tensor, converted: Tensor) -> None:
    if weakref.getweakrefs(parameter) or use_count(parameter) > 1:
        converted.__dict__[_MARK] = True


class HiddenFromSwap:
    """A method that a marked tensor lacks, the next time it is asked."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and tensor.__dict__.pop(_MARK, False):
            raise AttributeError(self._method.__name__)
        return self._method.__get__(tensor, owner)
