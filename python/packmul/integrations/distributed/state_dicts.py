"""Packed weights in the state dicts that `torch.distributed` stages or broadcasts.

It would give each a dense tensor of the same shape, and fill that.
"""

from collections.abc import Callable
from inspect import getmodule
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packmul._base.internals import LOCAL_TENSOR
from packmul.tensor import PackedTensor


def offload_tensor(
    original: Callable[..., Tensor], self: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if isinstance(x, PackedTensor):
        return x.detach().to("cpu", copy=True)
    return original(self, x, *args, **kwargs)


def broadcast_tensors(
    original: Callable[..., None],
    full_state_dict: dict[str, Any],
    local_state_dict: dict[str, Any],
    keys: list[str],
    device: torch.device,
    pg: Any = None,
) -> None:
    module: Any = getmodule(original)
    # Only the targets are known to all ranks.
    packed = [key for key in keys if _is_packed(local_state_dict.get(key))]
    for key in packed:
        message = [full_state_dict[key].detach() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(message, 0, pg)
        module._distribute_state_dict({key: message[0]}, local_state_dict, device, pg)
    if dense := [key for key in keys if key not in packed]:
        original(full_state_dict, local_state_dict, dense, device, pg)


def _is_packed(value: object) -> bool:
    return isinstance(getattr(value, LOCAL_TENSOR, value), PackedTensor)
