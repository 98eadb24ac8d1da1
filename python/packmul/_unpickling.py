"""Pickles name three functions as this module's. Each lives beside its class, and loads late.

So `torch.load(weights_only=True)` can be told of them before PyTorch is imported.
"""

from functools import partial
from importlib import import_module
from typing import Any

from packmul._base.imports import after_import

_HOMES = {
    "rebuild": "packmul.tensor.state",
    "rebuild_scaled": "packmul.compat.activation_scale",
    "rebuild_post_quant": "packmul.compat.post_quant.weight",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def _call(name: str, *arguments: object) -> object:
    return __getattr__(name)(*arguments)


def allow_in_torch_load() -> None:
    builders = [(partial(_call, name), f"{__name__}.{name}") for name in _HOMES]
    after_import("torch.serialization", lambda module: module.add_safe_globals(builders))
