"""Copies and casts, and new tensors that take only their shape from a packed one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from packmul._native import Error
from packmul._storage import operators
from packmul._storage.operators import can_use_kernels
from packmul._storage.storage import Storage
from packmul.tensor.ops.joins import in_order
from packmul.tensor.ops.table import implements
from packmul.tensor.packed import COMPUTE_TYPES, PackedTensor

aten = torch.ops.aten
_FACTORIES = """
    full_like ones_like rand_like randn_like zeros_like
    new_empty new_empty_strided new_full new_ones new_zeros
"""


@implements(aten.clone.default)
def clone(tensor: PackedTensor, *, memory_format: torch.memory_format | None = None) -> Any:
    storage, geometry = tensor._storage, tensor._geometry
    if memory_format == torch.contiguous_format and not tensor.is_contiguous():
        ordered = in_order(tensor)
        return NotImplemented if ordered is None else ordered
    if can_use_kernels(storage) and (storage.device.type == "cpu" or _is_part(tensor)):
        rectangle, geometry, additions = storage.crop(geometry)
        if additions is not None and additions is not storage.additions:
            additions = additions.mapped(Tensor.clone)
        weight = storage.family.copy(storage.readable("clone").slice(*rectangle))
        storage = Storage.of_weight(weight, additions, storage.device)
    else:
        storage = storage.mapped(Tensor.clone)
    return _in_memory_format(PackedTensor._wrap(storage, geometry, tensor.dtype), memory_format)


def _is_part(tensor: PackedTensor) -> bool:
    """Whether a copy needs fewer blocks than the storage has."""
    storage = tensor._storage
    return storage.crop(tensor._geometry)[0] != (0, storage.rows, 0, storage.columns)


@implements(aten._to_copy.default)
def to_copy(
    tensor: PackedTensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Any:
    dtype = dtype or tensor.dtype
    # Who asks for float64 wants a reference to compute with.
    is_packed = dtype == tensor.dtype or (dtype in COMPUTE_TYPES and dtype != torch.float64)
    if not is_packed or layout not in (None, torch.strided):
        return NotImplemented
    storage = tensor._storage.to(device or tensor.device, non_blocking)
    if pin_memory:
        storage = storage.mapped(Tensor.pin_memory)
    # A model's `to` asks this of each convolution, whose kernel would gain nothing from it.
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        memory_format = None
    return _in_memory_format(PackedTensor._wrap(storage, tensor._geometry, dtype), memory_format)


@implements(aten.dequantize.self)
def dequantize(tensor: PackedTensor) -> Tensor:
    return operators.dequantize(tensor._storage, tensor._geometry, tensor.dtype)


def _in_memory_format(tensor: PackedTensor, memory_format: torch.memory_format | None) -> Any:
    """Declines a copy whose strides must differ from the order in which the blocks lie."""
    if memory_format is None or memory_format == torch.preserve_format:
        return tensor
    return tensor if tensor.is_contiguous(memory_format=memory_format) else NotImplemented


@implements(aten.empty_like.default)
def empty_like(like: PackedTensor, *, device: torch.device | None = None, **options: Any) -> Any:
    """`Module.to_empty` gives a parameter or shard on meta its memory like this, still packed."""
    if not like.is_meta or device is None or device.type == "meta" or any(options.values()):
        return _from_shape(aten.empty_like.default, like, device=device, **options)
    return PackedTensor._wrap(like._storage.zeros(device), like._geometry, like.dtype)


@implements("aten::_assert_tensor_metadata")
def assert_metadata(tensor: PackedTensor, *args: Any, **facts: Any) -> None:
    """torch.export puts this before each cast."""
    if (device := facts.pop("device", None)) is not None and device.type != tensor.device.type:
        raise Error(f"the program needs a weight on {device}, not on {tensor.device}.")
    aten._assert_tensor_metadata.default(_shadow(tensor), *args, **facts)


def _shadow(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _from_shape(operator: Any, like: Tensor, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    return operator(_shadow(like), *args, device=device or like.device, **kwargs)


for _name in _FACTORIES.split():
    _operator = getattr(aten, _name).default
    implements(_operator)(partial(_from_shape, _operator))
