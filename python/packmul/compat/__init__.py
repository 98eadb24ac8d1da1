"""Classes that stand in for other libraries' own, with packmul's kernels behind them."""

from typing import TYPE_CHECKING

from packmul._base.imports import lazy_names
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

# The first brings in training and the models, which the other classes do without. `sparse` needs
# the quantized dtypes that PyTorch means to remove.
__getattr__ = lazy_names(
    __name__, {"compat.post_quant": ["PostQuantWeight", "implements"]}, ["sparse"]
)
