"""Lets `torch.load(weights_only=True)` read packed tensors, without importing PyTorch early."""

from typing import Any

from packmul._base.imports import after_import
from packmul._native import Error

# Version 1 had no scale, 2 no delta or adapters, 3 no input scale, and 4 no input order.
STATE_VERSION = 5


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= STATE_VERSION:
        raise Error(
            f"load: the packed tensor was saved in version {version!r} of packmul's layout, and "
            f"this release reads up to version {STATE_VERSION}. Upgrade packmul."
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
