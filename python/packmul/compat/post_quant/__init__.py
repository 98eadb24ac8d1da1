"""A drop-in for MindSpeed's PostQuantWeight: an 8-bit weight for each pass of a linear layer."""

from packmul.compat.post_quant import operators  # noqa: F401
from packmul.compat.post_quant.weight import PostQuantWeight, implements

__all__ = ["PostQuantWeight", "implements"]
