"""Pickles name three functions as this module's. Each lives beside its class, and loads late.

So `torch.load(weights_only=True)` can be told of them before PyTorch is imported.
"""

from functools import partial

from packmul._base.imports import after_import, lazy_names

_HOMES = {
    "tensor.state": ["rebuild"],
    "compat.activation_scale": ["rebuild_scaled"],
    "compat.post_quant.weight": ["rebuild_post_quant"],
}
__getattr__ = lazy_names(__name__, _HOMES)


def _call(name: str, *arguments: object) -> object:
    return __getattr__(name)(*arguments)


def allow_in_torch_load() -> None:
    builders = [(partial(_call, name), f"{__name__}.{name}") for (name,) in _HOMES.values()]
    after_import("torch.serialization", lambda module: module.add_safe_globals(builders))
