"""Lets `torch.load(weights_only=True)` read packed tensors, without importing PyTorch early."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from packmul._native import Error

STATE_VERSION = 2  # version 1 had no scale
_SERIALIZATION = "torch.serialization"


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
    if _SERIALIZATION in sys.modules:
        _allow(sys.modules[_SERIALIZATION])
    else:
        sys.meta_path.insert(0, _AllowOnImport())


def _allow(serialization: ModuleType) -> None:
    serialization.add_safe_globals([rebuild])


class _AllowOnImport:
    """Waits for PyTorch's import. It finds nothing itself: it asks the other finders."""

    def __init__(self) -> None:
        self._has_fired = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _SERIALIZATION or self._has_fired:
            return None
        self._has_fired = True
        spec = find_spec(name)
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader
        execute = loader.exec_module

        def execute_and_allow(module: ModuleType) -> None:
            del loader.exec_module  # the loader may serve other modules too
            execute(module)
            _allow(module)

        loader.exec_module = execute_and_allow  # type: ignore[method-assign]
        return spec
