"""Shared and pinned memory, and the way to another process."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from packmul._storage.storage import shared_copy
from packmul.tensor.ops.table import implements, intercepts
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten


@intercepts(Tensor.share_memory_)
def share_memory_(tensor: PackedTensor) -> PackedTensor:
    storage = tensor._storage
    if storage.weight is not None and storage.tiles.is_cpu and not storage.is_shared():
        storage.take_values_of(storage.mapped(shared_copy))
    return tensor


@intercepts(Tensor.is_shared)
def is_shared(tensor: PackedTensor) -> bool:
    return tensor._storage.is_shared()


@implements(aten.is_pinned.default)
def is_pinned(tensor: PackedTensor, device: torch.device | None = None) -> bool:
    return tensor._storage.tiles.is_pinned()


@implements(aten._pin_memory.default)
def pin_memory(tensor: PackedTensor, device: torch.device | None = None) -> PackedTensor:
    storage = tensor._storage.mapped(Tensor.pin_memory)
    return PackedTensor._wrap(storage, tensor._geometry, tensor.dtype)


@implements(aten.record_stream.default)
def record_stream(tensor: PackedTensor, stream: Any) -> None:
    for part in tensor._storage.parts().values():
        aten.record_stream.default(part, stream)


def _send(tensor: PackedTensor) -> tuple[Any, ...]:
    """As PyTorch does for a dense tensor, this moves the tiles to shared memory and sends that."""
    names, context = share_memory_(tensor).__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    return _receive, (parts, context, tensor.requires_grad, tensor._foreign_attributes())


def _receive(
    parts: dict[str, Tensor], context: Any, requires_grad: bool, attributes: Any
) -> Tensor:
    tensor: Tensor = PackedTensor.__tensor_unflatten__(parts, context, None, None)
    tensor.__dict__.update(attributes)
    tensor.requires_grad_(requires_grad)
    return tensor


ForkingPickler.register(PackedTensor, _send)
