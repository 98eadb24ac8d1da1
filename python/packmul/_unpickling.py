"""Lets `torch.load(weights_only=True)` read packed tensors, without importing PyTorch early."""

from typing import Any

from packmul._imports import after_import
from packmul._native import Error

STATE_VERSION = 2  # version 1 had no scale


def rebuild(version: int, state: dict[str, Any]) -> object:
    """Saved files name this function, so it must keep its module and name."""
    if version not in range(1, STATE_VERSION + 1):
        raise Error(
            f"load: the packed tensor was saved in version {version!r} of packmul's layout, and "
            f"this release reads up to version {STATE_VERSION}. Upgrade packmul."
        )
    from packmul.tensor import PackedTensor

    return PackedTensor._from_state({"scale": 1.0, **state})


def allow_in_torch_load() -> None:
    after_import("torch.serialization", lambda module: module.add_safe_globals([rebuild]))
