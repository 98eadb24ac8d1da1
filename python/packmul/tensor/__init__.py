"""The tensor subclass. The other modules register what PyTorch does with it."""

from packmul.tensor import ops, resharding, state  # noqa: F401
from packmul.tensor.packed import PackedTensor

__all__ = ["PackedTensor"]
