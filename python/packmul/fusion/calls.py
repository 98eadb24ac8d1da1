"""What a call of a fused module asks for, and whether a program may stand in for it."""

from collections.abc import Callable
from functools import cache
from inspect import Parameter, signature
from typing import Any

from torch import Tensor

from packmul._base.internals import (
    are_operators_observed,
    has_global_forward_hooks,
    has_torch_function_modes,
    is_any_autocast_enabled,
)
from packmul._base.tensors import DTYPES, is_plain
from packmul.fusion.builder import Reader
from packmul.fusion.watch import Watch

Forward = Callable[..., Any]


def is_observed() -> bool:
    """Whether something must see, or would change, the operators that a program stands for."""
    return bool(
        are_operators_observed()
        or has_torch_function_modes()
        or has_global_forward_hooks()
        or is_any_autocast_enabled()
    )


def is_unchanged(forward: Any) -> bool:
    """Whether it and all that it wraps are transformers' or ours. A wrapper copies the names."""
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    inner = getattr(forward, "__wrapped__", None)
    return home.startswith(("transformers.", "packmul.")) and (inner is None or is_unchanged(inner))


def is_hooked(module: Any) -> bool:
    return (it := Reader(module, "", Watch())).is_intercepted() or it.has_hooks()


@cache
def parameter_names(forward: Forward) -> list[str]:
    parameters = signature(forward).parameters.values()
    return [it.name for it in parameters if it.kind is Parameter.POSITIONAL_OR_KEYWORD][1:]


def by_name(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(forward), args, strict=False)) | kwargs


def is_fusable(x: Tensor) -> bool:
    return is_plain(x) and x.dtype in DTYPES and x.ndim == 3
