"""Classes that stand in for other libraries' own, with packmul's kernels behind them."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from packmul.compat.activation_scale import (
    WeightTensorWithLinearActivationScaleMetadata,
    to_weight_tensor_with_linear_activation_scale_metadata,
)
from packmul.compat.ggml_tensor import GGMLTensor
from packmul.compat.post_quant import PostQuantWeight, implements

__all__ = [
    "GGMLTensor",
    "PostQuantWeight",
    "WeightTensorWithLinearActivationScaleMetadata",
    "implements",
    "sparse",
    "to_weight_tensor_with_linear_activation_scale_metadata",
]

if TYPE_CHECKING:
    from packmul.compat import sparse
else:

    def __getattr__(name: str) -> ModuleType:
        # On first use, since it needs the quantized dtypes that PyTorch means to remove.
        if name == "sparse":
            return import_module("packmul.compat.sparse")
        raise AttributeError(f"module 'packmul.compat' has no attribute {name!r}")
