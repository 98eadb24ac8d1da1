"""Copies, casts and the two writes that a packed tensor takes: `copy_` and assigning `.data`."""

from typing import Any

import torch
from torch import Tensor

from packmul import _kernels
from packmul._native import Error
from packmul._storage import Storage
from packmul.ops.gathers import repacked, rows_of_blocks, run_of_blocks
from packmul.ops.table import implements, intercepts, read_only_error
from packmul.tensor import PackedTensor

aten = torch.ops.aten
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


@implements(aten.clone.default)
def clone(tensor: PackedTensor, *, memory_format: torch.memory_format | None = None) -> Any:
    if memory_format == torch.contiguous_format and not tensor.is_contiguous():
        blocks = rows_of_blocks(tensor)
        return NotImplemented if blocks is None else repacked(blocks, tensor)
    if tensor._storage.weight is None:
        storage, geometry = tensor._storage.snapshot(), tensor._geometry
    else:
        weight, geometry = tensor._own_blocks("clone")
        storage = Storage.of_weight(_kernels.copy(weight))
    return _in_memory_format(PackedTensor._wrap(storage, geometry, tensor.dtype), memory_format)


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
    if dtype not in _kernels.DTYPES or layout not in (None, torch.strided) or pin_memory:
        return NotImplemented
    storage = tensor._storage.to(device or tensor.device)
    return _in_memory_format(PackedTensor._wrap(storage, tensor._geometry, dtype), memory_format)


@implements(aten.copy_.default)
def copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Any:
    """A packed source brings its own format, so nothing is lost. Any other is quantized."""
    if not isinstance(target, PackedTensor):
        return NotImplemented
    storage = target._storage
    is_upright = storage.is_filled_by(target._geometry)
    if not is_upright and not storage.is_filled_by(target._geometry.transposed()):
        if target.numel() == 0:
            return target
        raise read_only_error("copy_")
    if not isinstance(source, Tensor):  # a Python number
        source = torch.tensor(source, device="cpu")
    try:
        source = source.expand(target.shape)
    except RuntimeError:
        raise Error(f"copy_: cannot copy {list(source.shape)} into {list(target.shape)}.") from None
    if not target.is_meta:
        upright = source if is_upright else source.permute(*reversed(range(source.ndim)))
        storage.take_values_of(_stored_like(upright, storage).to(target.device))
    return target


@implements(aten.detach_.default)
def detach_(tensor: PackedTensor) -> PackedTensor:
    return tensor


@implements(aten.native_batch_norm.default)
def batch_norm(*args: Any) -> Any:
    """In training it writes to the running statistics, which its schema does not say."""
    mean, variance, training = args[3:6]
    if training and (isinstance(mean, PackedTensor) or isinstance(variance, PackedTensor)):
        raise read_only_error("batch_norm")
    return NotImplemented


@intercepts(_set_data)
def set_data(tensor: PackedTensor, data: Tensor) -> None:
    if not isinstance(data, PackedTensor):
        raise Error(
            f"a packed tensor's .data must be packed too, not dense {data.dtype}. Assign "
            "packmul.quantize(values, format), or replace the parameter itself. A module with "
            "packed weights can be cast only to float32, bfloat16 or float16."
        )
    with torch._C.DisableTorchFunctionSubclass():
        _set_data(tensor, data)
    tensor._bind(data._storage, data._geometry, data.dtype)


def _stored_like(source: Tensor, storage: Storage) -> Storage:
    if isinstance(source, PackedTensor):
        if source._storage.is_filled_by(source._geometry):
            return source._storage
        if (blocks := rows_of_blocks(source)) is not None:
            return repacked(blocks, source)._storage
        if (blocks := run_of_blocks(source)) is not None:
            return repacked(blocks, source, source.shape)._storage
        source = source.dequantize(torch.float32)
    if source.is_meta:
        raise Error("copy_: the source is on meta and has no data.")
    values = source.to("cpu", source.dtype if source.dtype in _kernels.DTYPES else torch.float32)
    values = _kernels.plain("copy_", "the source", values).reshape(storage.rows, storage.columns)
    return Storage.of_weight(_kernels.quantize(values, storage.format))


def _in_memory_format(tensor: PackedTensor, memory_format: torch.memory_format | None) -> Any:
    """Declines a copy whose strides must differ from the order in which the blocks lie."""
    if memory_format is None or memory_format == torch.preserve_format:
        return tensor
    return tensor if tensor.is_contiguous(memory_format=memory_format) else NotImplemented
