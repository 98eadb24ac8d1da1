"""Packed weights that DDP or a distributed checkpoint broadcasts or stages.

PyTorch would give each a dense tensor of the same shape, and fill that.
"""

from collections.abc import Callable, Sequence
from inspect import getmodule
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packmul._base.internals import LOCAL_TENSOR
from packmul.tensor import PackedTensor


def broadcast_coalesced(
    original: Callable[..., None],
    process_group: Any,
    tensors: Sequence[Tensor],
    buffer_size: int,
    src: int = 0,
) -> None:
    for tensor in tensors:
        if isinstance(tensor, PackedTensor):
            received = broadcast(tensor, process_group, src)
            if process_group.rank() != src:
                tensor.detach().copy_(received)
    if dense := [tensor for tensor in tensors if not isinstance(tensor, PackedTensor)]:
        original(process_group, dense, buffer_size, src)


def broadcast(tensor: PackedTensor, group: Any, source: int) -> PackedTensor:
    """The source rank's tensor. It travels as its public bytes."""
    message: list[Any] = [tensor.detach()]
    dist.broadcast_object_list(message, group=group, group_src=source)
    received: PackedTensor = message[0].to(tensor.device)
    return received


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
