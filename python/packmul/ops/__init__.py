"""What PyTorch's functions and operators do with a packed tensor.

Each module registers its handlers on import.
"""

from packmul.ops import copies, embedding, gathers, linear, memory, products
from packmul.ops.table import dispatch

__all__ = ["copies", "dispatch", "embedding", "gathers", "linear", "memory", "products"]
