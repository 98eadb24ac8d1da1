"""Classes that stand in for other libraries' own, with packmul's kernels behind them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from packmul.compat.activation_scale import (
    WeightTensorWithLinearActivationScaleMetadata,
    to_weight_tensor_with_linear_activation_scale_metadata,
)
from packmul.compat.ggml_tensor import GGMLTensor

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
    from packmul.compat.post_quant import PostQuantWeight, implements
else:

    def __getattr__(name: str) -> Any:
        # On first use, since it needs the quantized dtypes that PyTorch means to remove.
        if name == "sparse":
            return import_module("packmul.compat.sparse")
        # These bring in training and the models, which the other classes do without.
        if name in ("PostQuantWeight", "implements"):
            return getattr(import_module("packmul.compat.post_quant"), name)
        raise AttributeError(f"module 'packmul.compat' has no attribute {name!r}")
