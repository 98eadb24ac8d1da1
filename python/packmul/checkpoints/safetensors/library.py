"""Reaches the safetensors package, an optional dependency."""

from typing import Any

from packmul._native import Error

# The first that reads without mapping the file.
_OLDEST = (0, 8)
_ADVICE = "safetensors files need safetensors 0.8 or later (pip install -U safetensors)"


def import_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise Error(f"{_ADVICE}: {error}") from error
    if tuple(map(int, safetensors.__version__.split(".")[:2])) < _OLDEST:
        raise Error(f"{_ADVICE}, not {safetensors.__version__}.")
    return safetensors
