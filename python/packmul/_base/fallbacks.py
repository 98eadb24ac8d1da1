"""The switch for operators that have to run on dequantized values."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from packmul._base.warnings import FallbackWarning, user_call
from packmul._native import Error

_MODES = ("allow", "warn", "error")
_VARIABLE = "PACKMUL_FALLBACKS"

_default_mode: str | None = None  # until the user chooses
_local_mode: ContextVar[str] = ContextVar("packmul.fallbacks")


def set_fallbacks(mode: str) -> None:
    """Makes "allow", "warn" or "error" the mode of every thread, outside `fallbacks` blocks."""
    global _default_mode
    _default_mode = _checked("fallbacks", mode)


@contextmanager
def fallbacks(mode: str) -> Iterator[None]:
    """Says what an operator that is not fused does within the block: "allow", "warn" or "error"."""
    token = _local_mode.set(_checked("fallbacks", mode))
    try:
        yield
    finally:
        _local_mode.reset(token)


def report_fallback(operation: str, format: str, shape: tuple[int, ...]) -> None:
    mode = _local_mode.get(_default_mode)
    mode = mode or _checked(_VARIABLE, os.environ.get(_VARIABLE) or "allow")
    if mode == "allow":
        return
    message = f"{operation} falls back to the dequantized values of a {format} {list(shape)}."
    if mode == "error":
        raise Error(f"{message} Call dequantize() if that is meant, or allow packmul.fallbacks.")
    warnings.warn(message, FallbackWarning, stacklevel=user_call().level)


def _checked(what: str, mode: str) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise Error(f"{what}: the mode is 'allow', 'warn' or 'error', not {mode!r}.")
    return mode
