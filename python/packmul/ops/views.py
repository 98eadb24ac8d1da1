"""Every view operator: t, slice, select, split, detach, expand and the rest.

No data moves. A view is packed even where no kernel can use it, so that a write to it is seen.
"""

from typing import Any

import torch
from torch._ops import OpOverload

from packmul._geometry import Geometry
from packmul._native import Error
from packmul.tensor import PackedTensor

_ALIASES = {torch.ops.aten.detach.default, torch.ops.aten.alias.default}


def view(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base: PackedTensor = args[0]
    storage = base._storage

    def wrap(shadow: torch.Tensor) -> PackedTensor:
        if shadow.dtype != base.dtype or shadow.is_neg():
            raise Error(
                f"{operator.overloadpacket.__name__}: a packed tensor's bits are not its values. "
                "Call dequantize() or to_blocks() first."
            )
        return PackedTensor._wrap(storage, Geometry.of(shadow), base.dtype)

    # A view shares its base's version counter, which an inference tensor lacks.
    with torch._C._InferenceMode(base.is_inference()):
        if operator in _ALIASES:
            return PackedTensor._wrap(storage, base._geometry, base.dtype)
        # PyTorch works out the geometry, on a tensor without data.
        with torch._C._DisableTorchDispatch():
            whole = torch.empty(storage.rows * storage.columns, dtype=base.dtype, device="meta")
            shadows = operator(whole.as_strided(*base._geometry), *args[1:], **kwargs)
        return wrap(shadows) if isinstance(shadows, torch.Tensor) else list(map(wrap, shadows))
