"""Methods that would read a tensor's dense memory without asking the dispatcher."""

from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._native import Error
from packmul.ops.table import fall_back, intercepts
from packmul.tensor import PackedTensor


@intercepts(Tensor.data_ptr)
def data_ptr(tensor: PackedTensor) -> int:
    """An address within the tiles. Libraries find tied weights by comparing these."""
    storage = tensor._storage
    if storage.weight is None:
        return 0
    values = max(1, storage.rows * storage.columns)
    return storage.tiles.data_ptr() + storage.tiles.numel() * tensor._geometry.offset // values


@intercepts(Tensor.tolist)
def tolist(tensor: PackedTensor) -> Any:
    return fall_back("tolist", tensor).tolist()


@intercepts(Tensor.__format__)
def format_(tensor: PackedTensor, specification: str) -> str:
    return format(tensor.item() if tensor.ndim == 0 else repr(tensor), specification)


@intercepts(Tensor.numpy)
def numpy(tensor: PackedTensor, *, force: bool = False) -> NDArray[Any]:
    values = fall_back("numpy", tensor).numpy(force=force)
    values.flags.writeable = False  # a write would not reach the tensor
    return values


@intercepts(Tensor.__array__)
def array(tensor: PackedTensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    values = numpy(tensor)
    return values.astype(values.dtype if dtype is None else dtype, copy=bool(copy))


@intercepts(Tensor.__dlpack__)
def dlpack(tensor: PackedTensor, **options: object) -> NoReturn:
    raise Error("a packed tensor has no dense memory to share. Call dequantize() first.")


@intercepts(Tensor.element_size)
def element_size(tensor: PackedTensor) -> float:
    """Libraries measure a model by multiplying this with `numel()`. Tracers need the dtype's."""
    if torch.compiler.is_compiling():
        return tensor.dtype.itemsize
    size = tensor._storage.bytes_per_value()
    return int(size) if size.denominator == 1 else float(size)


@intercepts(Tensor.untyped_storage)
def untyped_storage(tensor: PackedTensor) -> Any:
    """It has no memory, and PyTorch would abort on asking whether that is shared."""
    with torch._C.DisableTorchFunctionSubclass():
        memory = tensor.untyped_storage()
    memory.is_shared = bool  # type: ignore[method-assign]
    return memory
