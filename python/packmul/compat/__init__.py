"""Classes that stand in for other libraries' own, with packmul's kernels behind them."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from packmul.compat.ggml_tensor import GGMLTensor

__all__ = ["GGMLTensor", "sparse"]

if TYPE_CHECKING:
    from packmul.compat import sparse
else:

    def __getattr__(name: str) -> ModuleType:
        # On first use, since it needs the quantized dtypes that PyTorch means to remove.
        if name == "sparse":
            return import_module("packmul.compat.sparse")
        raise AttributeError(f"module 'packmul.compat' has no attribute {name!r}")
