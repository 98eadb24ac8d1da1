"""Model files. Headers need no PyTorch, so the names that do load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from packmul.checkpoints.header import Header, Part, TensorInfo
from packmul.checkpoints.metadata import type_name

if TYPE_CHECKING:
    from packmul.checkpoints.loading import load
    from packmul.checkpoints.reading import Checkpoint
    from packmul.checkpoints.saving import save
    from packmul.checkpoints.writing import GGUFWriter

__all__ = ["Checkpoint", "GGUFWriter", "Header", "Part", "TensorInfo", "load", "save", "type_name"]

_LAZY_MODULES = {
    "Checkpoint": "reading",
    "GGUFWriter": "writing",
    "load": "loading",
    "save": "saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
