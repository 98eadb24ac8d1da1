"""Model files. Headers need no PyTorch, so the names that do load on first use."""

from typing import TYPE_CHECKING

from packmul._base.imports import lazy_names
from packmul.checkpoints.header import GGUFHeader, Part, TensorInfo
from packmul.checkpoints.metadata import type_name

if TYPE_CHECKING:
    from packmul.checkpoints.reading import Checkpoint
    from packmul.checkpoints.serialization import load, save
    from packmul.checkpoints.writing import GGUFWriter

__all__ = [
    "Checkpoint",
    "GGUFHeader",
    "GGUFWriter",
    "Part",
    "TensorInfo",
    "load",
    "save",
    "type_name",
]

_LAZY_NAMES = {
    "checkpoints.reading": ["Checkpoint"],
    "checkpoints.serialization": ["load", "save"],
    "checkpoints.writing": ["GGUFWriter"],
}
__getattr__ = lazy_names(__name__, _LAZY_NAMES)
