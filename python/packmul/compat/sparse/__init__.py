"""Drop-ins for `torch.ao.nn.sparse.quantized`, under any quantized engine."""

from packmul.compat.sparse import dynamic
from packmul.compat.sparse.linear import Linear
from packmul.compat.sparse.params import LinearPackedParams

__all__ = ["Linear", "LinearPackedParams", "dynamic"]
