"""Packed weights under DistributedDataParallel, which starts by copying the first rank's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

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
