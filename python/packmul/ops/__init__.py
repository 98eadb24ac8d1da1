"""What PyTorch's functions and operators do with a packed tensor.

Each module registers its handlers on import.
"""

from packmul.ops import (  # noqa: F401
    convolution,
    copies,
    embedding,
    gathers,
    linear,
    memory,
    products,
    rebinding,
    sharing,
    stacks,
    writes,
)
from packmul.ops.table import dispatch

__all__ = ["dispatch"]
