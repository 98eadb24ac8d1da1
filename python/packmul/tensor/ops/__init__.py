"""What PyTorch's functions and operators do with a packed tensor.

Each module registers its handlers on import.
"""

from packmul.tensor.ops import (  # noqa: F401
    convolution,
    copies,
    embedding,
    gathers,
    joins,
    linear,
    matmul,
    memory,
    rebinding,
    sharing,
    stacks,
    writes,
)
from packmul.tensor.ops.table import dispatch
from packmul.tensor.packed import PackedTensor

PackedTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
