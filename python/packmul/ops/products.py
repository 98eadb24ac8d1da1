"""Matrix products as the dispatcher sees them. Autograd derives its gradients from these too."""

from typing import Any

import torch
from torch import Tensor

from packmul import _kernels
from packmul._geometry import row_sets
from packmul._native import Error
from packmul.ops.table import can_use_kernels, implements
from packmul.tensor import PackedTensor

aten = torch.ops.aten
_SLAB_VALUES = 1 << 19


def check_operand(operation: str, what: str, operand: Tensor, weight: Tensor) -> None:
    if operand.device != weight.device:
        raise Error(
            f"{operation}: {what} is on {operand.device}, but the weight is on {weight.device}."
        )
    if operand.layout is not torch.strided:
        raise Error(f"{operation}: {what} must be dense, not {operand.layout}.")
    _kernels.check_dtype(operation, what, operand.dtype)


def check_bias(operation: str, bias: Tensor, weight: Tensor, output: tuple[int, ...]) -> None:
    check_operand(operation, "the bias", bias, weight)
    sizes = zip(reversed(bias.shape), reversed(output), strict=False)
    if bias.ndim > len(output) or any(size not in (1, needed) for size, needed in sizes):
        raise Error(
            f"{operation}: a bias of shape {list(bias.shape)} does not fit an output of shape "
            f"{list(output)}."
        )


@implements(aten.mm.default)
def mm(left: Tensor, right: Tensor) -> Tensor:
    return _product("mm", left, right, None)


@implements(aten.addmm.default)
def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if not isinstance(left, PackedTensor) and not isinstance(right, PackedTensor):
        return NotImplemented
    if isinstance(bias, PackedTensor):
        bias = bias.dequantize()
    if alpha == 1 and beta in (0, 1):
        return _product("addmm", left, right, bias if beta == 1 else None)
    # In float32, since the product alone may overflow where the scaled one does not.
    x, weight = (left, right) if isinstance(right, PackedTensor) else (right, left)
    check_operand("addmm", "the input", x, weight)
    y = _product("addmm", left.float(), right.float(), None)
    check_bias("addmm", bias, weight, y.shape)
    y = y * alpha
    return (y if beta == 0 else torch.add(y, bias, alpha=beta)).to(x.dtype)


@implements(aten.bmm.default)
def bmm(left: Tensor, right: Tensor) -> Any:
    """matmul expands a 2-D weight and comes here when it cannot merge the input's dimensions."""
    if left.ndim != 3 or right.ndim != 3 or left.shape[0] != right.shape[0] or left.shape[0] == 0:
        return NotImplemented
    if isinstance(right, PackedTensor) and right.stride(0) == 0:
        return mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    return torch.stack([torch.mm(*pair) for pair in zip(left, right, strict=True)])


@implements(aten.mv.default)
def mv(matrix: Tensor, vector: Tensor) -> Any:
    if vector.ndim != 1:
        return NotImplemented
    return _product("mv", matrix, vector.unsqueeze(1), None).squeeze(1)


def _product(operation: str, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise Error(f"{operation}: cannot multiply {list(left.shape)} by {list(right.shape)}.")
    if isinstance(right, PackedTensor):
        x = left.dequantize() if isinstance(left, PackedTensor) else left
        return _times_packed(operation, x, right, bias)
    assert isinstance(left, PackedTensor)
    if bias is not None:
        check_bias(operation, bias, left, (left.shape[0], right.shape[1]))
        bias = torch.atleast_2d(bias).t()
    y = _times_packed(operation, right.t(), left.t(), bias)  # type: ignore[arg-type]
    return y.t().contiguous()


def _times_packed(operation: str, x: Tensor, right: PackedTensor, bias: Tensor | None) -> Tensor:
    outputs = right.shape[1]
    check_operand(operation, "the input", x, right)
    if bias is not None:
        check_bias(operation, bias, right, (x.shape[0], outputs))
    if not can_use_kernels(x, bias):
        dense = right.dequantize(x.dtype)
        return x @ dense if bias is None else torch.addmm(bias.to(x.dtype), x, dense)

    if rectangles := row_sets(right._geometry, right._storage.columns, True):
        weights = [right._weight(operation, rectangle) for rectangle in rectangles]
        if bias is None or bias.shape == (outputs,):
            return _kernels.interleaved_linear(x, weights, bias)
        y = _kernels.interleaved_linear(x.float(), weights, None)
    else:
        y = _times_slabs(operation, x.float(), right)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _times_slabs(operation: str, x: Tensor, right: PackedTensor) -> Tensor:
    """For views that no kernel takes. Only a slab of the weight is dense at a time."""
    y = x.new_zeros(x.shape[0], right.shape[1])
    by_outputs = right.stride(1) > right.stride(0)
    geometry = right._geometry.transposed() if by_outputs else right._geometry
    rows, columns = geometry.shape
    step = max(1, _SLAB_VALUES // max(1, columns, geometry.strides[0]))
    for first in range(0, rows, step):
        part = geometry.narrowed(first, min(step, rows - first))
        slab = right._storage.values(operation, part, torch.float32)
        if by_outputs:
            y[:, first : first + step] = x @ slab.t()
        else:
            y.addmm_(x[:, first : first + step], slab)
    return y
