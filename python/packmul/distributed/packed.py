"""Importing this teaches `torch.distributed` about packed tensors."""

import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch.distributed

from packmul._imports import after_import
from packmul.distributed import checkpoint, frozen, placements, replicas  # noqa: F401


def _plug(plug_into: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        plug_into(module)
    except AttributeError as error:  # one process must still work with such a release
        warnings.warn(f"packmul cannot plug into this {module.__name__}: {error}", stacklevel=2)


if torch.distributed.is_available():
    _plug(replicas.plug_into, torch.distributed)
    after_import("torch.distributed.tensor.placement_types", partial(_plug, placements.plug_into))
