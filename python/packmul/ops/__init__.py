"""What PyTorch's functions and operators do with a packed tensor.

Each module registers its handlers on import.
"""

from packmul.ops import (  # noqa: F401
    convolution,
    copies,
    embedding,
    gathers,
    joins,
    linear,
    memory,
    products,
    rebinding,
    sharing,
    stacks,
    writes,
)
from packmul.ops.table import dispatch

import packmul.distributed.packed  # noqa: F401  # isort: skip (it needs the handlers' table)

__all__ = ["dispatch"]
