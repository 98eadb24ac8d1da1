"""Extends the parts of `torch.distributed` that have no hooks, once somebody imports them."""

import warnings
from collections.abc import Callable
from types import ModuleType

import torch.distributed

from packmul._base.imports import after_import


def plug(name: str, plug_into: Callable[[ModuleType], None]) -> None:
    def try_to(module: ModuleType) -> None:
        try:
            plug_into(module)
        except AttributeError as error:  # one process must still work with such a release
            warnings.warn(f"packmul cannot plug into this {name}: {error}", stacklevel=2)

    if torch.distributed.is_available():
        after_import(name, try_to)
