"""Checks on dense tensors, and their form for the extensions, which see only addresses."""

import torch
from torch import Tensor, strided

from packmul._base.internals import DisableTorchDispatch
from packmul._native import DType, Error

DTYPES = {
    torch.float32: DType.float32,
    torch.bfloat16: DType.bfloat16,
    torch.float16: DType.float16,
}
#: The format that holds each of those types as it is.
FLOAT_FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

#: As the extensions take them: the address, sizes, type and strides.
NativeMatrix = tuple[int, int, int, DType, int, int]
NativeVector = tuple[int, int, DType, int]


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is just the numbers at its address, in this process's memory."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is strided
        and not tensor.is_nested
        and not tensor.is_neg()
    )


def has_values(tensor: Tensor) -> bool:
    """As `is_plain`, on any device."""
    return (
        type(tensor) in PLAIN_TYPES
        and not tensor.is_meta
        and tensor.layout is strided
        and not tensor.is_nested
        and not tensor.is_neg()
    )


def cpu_values(operation: str, what: str, tensor: Tensor) -> Tensor:
    """The values in this process's memory, copied there if they are on another device."""
    return dense_values(operation, what, tensor).cpu()


def dense_values(operation: str, what: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise Error(f"{operation}: {what} is on meta and has no values.")
    tensor = tensor.detach().resolve_neg()
    if not has_values(tensor):
        kind = (
            "a nested tensor" if tensor.is_nested else f"{type(tensor).__name__}, {tensor.layout}"
        )
        raise Error(f"{operation}: {what} must be an ordinary dense tensor, not {kind}.")
    return tensor


def as_numbers(operation: str, what: str, given: object) -> Tensor:
    """A tensor, an array, a list or a number, as a plain tensor on the CPU."""
    try:
        tensor = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"{operation}: {what} must be numbers, not {type(given).__name__}.") from None
    return cpu_values(operation, what, tensor)


def check_dtype(operation: str, what: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise Error(f"{operation}: {what} must be float32, bfloat16 or float16, not {dtype}.")


class MixedDevicesError(Error, RuntimeError):
    """Also a RuntimeError, which is what PyTorch raises and callers catch."""


def mixed_devices_error(
    operation: str, what: str, device: torch.device, of_weight: torch.device
) -> MixedDevicesError:
    return MixedDevicesError(
        f"{operation}: {what} is on {device}, but the weight is on {of_weight}. "
        "Expected all tensors to be on the same device."
    )


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # Real memory, also while a mode makes new tensors fake.
    with DisableTorchDispatch():
        return torch.empty(shape, dtype=dtype, device="cpu")


def native_vector(tensor: Tensor) -> NativeVector:
    (size,), (stride,) = tensor.shape, tensor.stride()
    return tensor.data_ptr(), size, DTYPES[tensor.dtype], stride


def native_matrix(tensor: Tensor) -> NativeMatrix:
    rows, columns = tensor.shape
    row_stride, column_stride = tensor.stride()
    return tensor.data_ptr(), rows, columns, DTYPES[tensor.dtype], row_stride, column_stride


def gather_columns(values: Tensor, columns: Tensor) -> Tensor:
    """`values[..., columns]`, by the fastest operator."""
    if values.numel() == values.shape[-1]:
        return values.reshape(-1).index_select(0, columns).view(*values.shape[:-1], len(columns))
    return values.gather(-1, columns.expand(*values.shape[:-1], -1))


def inverse_permutation(order: Tensor) -> Tensor:
    """The place of each number in `order`."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
