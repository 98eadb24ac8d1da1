"""Methods that would read a tensor's dense memory without asking the dispatcher."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._base.internals import DisableTorchFunctionSubclass
from packmul._native import Error
from packmul.tensor.ops.fallback import fall_back
from packmul.tensor.ops.table import intercepts
from packmul.tensor.packed import PackedTensor


@intercepts(Tensor.data_ptr)
def data_ptr(tensor: PackedTensor) -> int:
    """An address within the tiles. Libraries find tied weights by comparing these."""
    storage = tensor._storage
    if storage.weight is None:
        return 0
    values = max(1, storage.rows * storage.columns)
    return storage.tiles.data_ptr() + storage.tiles.numel() * tensor._geometry.offset // values


@intercepts(Tensor.is_set_to)
def is_set_to(tensor: Tensor, other: Tensor) -> bool:
    if not isinstance(tensor, PackedTensor) or not isinstance(other, PackedTensor):
        return False
    return tensor._storage is other._storage and tensor._geometry == other._geometry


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
    with DisableTorchFunctionSubclass():
        memory = tensor.untyped_storage()
    memory.is_shared = bool  # type: ignore[method-assign]
    return memory


@intercepts(Tensor.view)
def view(tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype", args[0] if args else None)
    if not isinstance(dtype, torch.dtype) or dtype == tensor.dtype:
        return NotImplemented
    return _reinterpreted("view", tensor, lambda values: values.view(dtype))


@intercepts(torch.view_as_complex)
def view_as_complex(input: PackedTensor) -> Any:
    return _reinterpreted("view_as_complex", input, torch.view_as_complex)


def _reinterpreted(name: str, tensor: PackedTensor, view: Callable[[Tensor], Tensor]) -> Any:
    """An inference tensor, since a write to this copy must raise. In inference mode none would."""
    if torch.is_inference_mode_enabled() or torch.compiler.is_compiling():
        return NotImplemented
    with torch.inference_mode():
        return view(fall_back(name, tensor))
