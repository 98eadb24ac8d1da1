"""Lets `torch.load(weights_only=True)` read packed tensors, without importing PyTorch early."""

from typing import Any

from packmul._base.imports import after_import
from packmul._native import Error

# Version 4 adds the input scale, and 5 the input order.
OLDEST_VERSION = 3
STATE_VERSION = 5


def check_version(version: object) -> None:
    if type(version) is not int or not OLDEST_VERSION <= version <= STATE_VERSION:
        advice = "" if type(version) is int and version < OLDEST_VERSION else " Upgrade packmul."
        raise Error(
            f"load: the packed tensor was saved in version {version!r} of packmul's layout, and "
            f"this release reads versions {OLDEST_VERSION} to {STATE_VERSION}.{advice}"
        )


def rebuild(version: int, state: dict[str, Any]) -> object:
    """Saved files name this function, so it must keep its module and name."""
    check_version(version)
    from packmul.tensor.state import from_pickle

    return from_pickle(version, state)


def rebuild_scaled(version: int, state: dict[str, Any]) -> object:
    """The same for `compat.WeightTensorWithLinearActivationScaleMetadata`."""
    from packmul.compat.activation_scale import from_pickle

    return from_pickle(version, state)


def rebuild_post_quant(version: int, state: dict[str, Any]) -> object:
    """The same for `compat.PostQuantWeight`."""
    from packmul.compat.post_quant.weight import from_pickle

    return from_pickle(version, state)


def allow_in_torch_load() -> None:
    builders = [rebuild, rebuild_scaled, rebuild_post_quant]
    after_import("torch.serialization", lambda module: module.add_safe_globals(builders))
