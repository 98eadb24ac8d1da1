"""Classes that stand in for other libraries' own, with packmul's kernels behind them."""

from packmul.compat.ggml_tensor import GGMLTensor

__all__ = ["GGMLTensor"]
