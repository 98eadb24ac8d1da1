"""Between packed tensors, dense values and public bytes."""

import operator
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._base.formats import format_info, has_own_rows
from packmul._base.tensors import check_dtype, cpu_values
from packmul._native import Error
from packmul._storage import input_scales, tensor_scales
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage, checked_scale
from packmul._storage.tiling import stored_shape
from packmul.conversion import feedback, fine_tunes
from packmul.conversion.statistics import checked_hessians, checked_importance
from packmul.devices import cpu
from packmul.tensor import PackedTensor

RawBlocks = Tensor | NDArray[np.uint8] | bytes | bytearray | memoryview


def quantize(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
    importance: Tensor | None = None,
    hessian: Tensor | None = None,
    input_scale: Tensor | float | None = None,
    scale_rule: str | None = None,
    seed: int | None = None,
) -> PackedTensor:
    """Packs a float32, bfloat16 or float16 tensor in blocks along its last dimension.

    The result has the same shape, dtype and device. A packed weight is quantized anew from its
    values, and stochastically if rounding to nearest would lose its delta or adapters. A 1 x 1
    convolution's blocks run along its input channels. nvfp4 takes a `scale` for the whole tensor if
    its values are too small or too large without.

    Args:
        group_size: how many values of a row share a scale in a grouped format such as "int4": a
            multiple of 16, or -1 for all.
        scaling: in its place, "row", "tensor" or "block" (128 x 128).
        scale_dtype: the type of those scales: torch.float16, torch.bfloat16 or torch.float32.
        importance: the mean square of each input channel, by which its errors count. A stack of
            experts may have a row for each.
        hessian: the mean of `x x^T`, with which later columns make up for the errors of earlier
            ones (GPTQ). Its diagonal is the default importance.
        input_scale: stores `weight * input_scale`, and computes with `x / input_scale`. The
            other two are of x itself all the same.
        scale_rule: rounds as training does, to nearest even. An MX format's scales are rounded
            by "floor" or "ceil", and those of nvfp4 and fp8 to "nearest".
        seed: the same, but rounds the values stochastically.
    """
    has_rule = scale_rule is not None or seed is not None
    if has_rule and (importance is not None or hessian is not None):
        raise Error("quantize: scale_rule and seed leave no choice to an importance or a hessian.")
    info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=scale_dtype)
    values = values_to_pack("quantize", weight)
    matrix, shape = as_matrix(values), Geometry.contiguous(values.shape).without_window().shape
    hessians = None if hessian is None else checked_hessians(hessian, shape)
    if importance is not None:
        importance = checked_importance(importance, shape)
    elif hessians is not None:
        importance = hessians.diagonal(0, 1, 2)
    additions = None
    if input_scale is not None:
        scale = input_scales.checked("quantize", input_scale, shape[-1])
        matrix, additions = matrix * scale, Additions(input_scale=scale) if len(scale) else None
        importance = None if importance is None else importance / scale / scale
        hessians = None if hessians is None else hessians / scale / scale[:, None]
    tensor_scale = 1.0
    if has_rule:
        from packmul.training.packing import pack_by_rule  # it builds on this module

        packed = pack_by_rule(matrix, info, scale_rule, seed)._storage.readable("quantize")
    else:
        matrix, tensor_scale = tensor_scales.split_off(matrix, info)
        packed = cpu.quantize(matrix, info, importance)
    if hessians is not None and matrix.numel() and feedback.can_refine(info):
        packed = feedback.refined(packed, matrix, hessians)
    if tensor_scale != 1:
        packed = packed.scaled(tensor_scale)
    additions = additions and additions.mapped(lambda part: part.to(weight.device))
    storage = Storage.of_weight(packed, additions, weight.device)
    result = PackedTensor._wrap(storage, Geometry.contiguous(values.shape), weight.dtype)
    is_nearest = hessians is None and not has_rule
    return fine_tunes.keeping_changes(weight, result) if is_nearest else result


def values_to_pack(operation: str, weight: Tensor) -> Tensor:
    if not isinstance(weight, Tensor):
        raise Error(f"{operation}: the weight must be a tensor, not {type(weight).__name__}.")
    check_dtype(operation, "the weight", weight.dtype)
    if isinstance(weight, PackedTensor):
        weight = weight.dequantize(torch.float32)
    values = cpu_values(operation, "the weight", weight)
    check_shape(operation, values.shape)
    return values


def as_matrix(values: Tensor) -> Tensor:
    return values.reshape(_matrix_shape(values.shape))


def from_blocks(
    raw: RawBlocks,
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    scale: float | Tensor = 1.0,
    *,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
) -> PackedTensor:
    """Copies blocks in a format's public layout, as GGUF files hold them, into a packed tensor.

    ggml's blocks may span rows. The values are the blocks' times `scale`. The keywords are those of
    `quantize`.
    """
    info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=scale_dtype)
    check_dtype("from_blocks", "the dtype", dtype)
    try:
        sizes = [operator.index(size) for size in shape]
    except TypeError:
        raise Error(f"from_blocks: the shape must be a list of integers, not {shape!r}.") from None
    check_shape("from_blocks", sizes)
    factor, blocks = checked_scale("from_blocks", scale), _bytes(raw)
    count, rest = divmod(prod(sizes), info.block_values)
    if rest:
        raise Error(
            f"from_blocks: {info.name} has blocks of {info.block_values} values, which do not "
            f"divide the {prod(sizes)} of shape {sizes}."
        )
    rows, columns = _matrix_shape(sizes) if has_own_rows(info) else stored_shape(sizes, info)
    size = rows * info.row_bytes(columns) if has_own_rows(info) else count * info.block_bytes
    if blocks.size != size and not info.is_sparse:
        raise Error(
            f"from_blocks: shape {sizes} in {info.name} takes {size} bytes, not {blocks.size}."
        )
    weight = cpu.from_blocks(blocks, info, rows, columns).scaled(factor)
    storage = Storage.of_weight(weight, None, device_of(raw))
    return PackedTensor._wrap(storage, Geometry.contiguous(sizes), dtype)


def device_of(given: object) -> torch.device:
    """Where what is packed from it belongs."""
    return given.device if isinstance(given, Tensor) else torch.device("cpu")


def to_blocks(weight: PackedTensor) -> Tensor:
    """The same as `weight.to_blocks()`."""
    return _packed("to_blocks", weight).to_blocks()


def dequantize(weight: PackedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `weight.dequantize(dtype)`."""
    return _packed("dequantize", weight).dequantize(dtype)


def _matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    *leading, columns = Geometry.contiguous(shape).without_window().shape
    return prod(leading), columns


def check_shape(operation: str, shape: Sequence[int]) -> None:
    if not shape:
        raise Error(f"{operation}: a weight needs at least one dimension.")
    if min(shape) < 0 or prod(max(1, size) for size in shape) >= 2**63:
        raise Error(f"{operation}: a weight cannot have the shape {list(shape)}.")


def _bytes(raw: RawBlocks) -> NDArray[np.uint8]:
    if isinstance(raw, bytes | bytearray | memoryview):
        return np.frombuffer(raw if memoryview(raw).c_contiguous else bytes(raw), np.uint8)
    if not isinstance(raw, Tensor | np.ndarray):
        raise Error(
            f"from_blocks: the blocks must be a tensor, array or bytes, not {type(raw).__name__}."
        )
    if raw.dtype != (torch.uint8 if isinstance(raw, Tensor) else np.uint8):
        raise Error(f"from_blocks: the blocks must be uint8, not {raw.dtype}.")
    if isinstance(raw, Tensor):
        raw = cpu_values("from_blocks", "the blocks", raw).numpy()
    return np.ascontiguousarray(raw).reshape(-1)


def _packed(operation: str, weight: object) -> PackedTensor:
    if not isinstance(weight, PackedTensor):
        raise Error(f"{operation}: the weight must be packed, not a {type(weight).__name__}.")
    return weight
