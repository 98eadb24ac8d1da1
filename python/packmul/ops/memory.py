"""Methods that would read a tensor's dense memory without asking the dispatcher."""

from typing import Any, NoReturn

from numpy.typing import NDArray
from torch import Tensor

from packmul._native import Error
from packmul.ops.table import intercepts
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
    return tensor.dequantize().tolist()


@intercepts(Tensor.__format__)
def format_(tensor: PackedTensor, specification: str) -> str:
    return format(tensor.item() if tensor.ndim == 0 else repr(tensor), specification)


@intercepts(Tensor.numpy)
def numpy(tensor: PackedTensor, *, force: bool = False) -> NDArray[Any]:
    values = tensor.dequantize().numpy()
    values.flags.writeable = False  # a write would not reach the tensor
    return values


@intercepts(Tensor.__array__)
def array(tensor: PackedTensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    values = numpy(tensor)
    return values.astype(values.dtype if dtype is None else dtype, copy=bool(copy))


@intercepts(Tensor.__dlpack__)
def dlpack(tensor: PackedTensor, **options: object) -> NoReturn:
    raise Error("a packed tensor has no dense memory to share. Call dequantize() first.")


@intercepts(Tensor.share_memory_)
def share_memory_(tensor: PackedTensor) -> NoReturn:
    raise Error("share_memory_: a packed tensor goes to another process as a copy, by pickle.")


@intercepts(Tensor.is_shared)
def is_shared(tensor: PackedTensor) -> bool:
    return False
