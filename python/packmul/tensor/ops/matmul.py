"""Matrix products as the dispatcher sees them. Autograd derives its gradients from these too."""

from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import DTYPES, check_dtype, mixed_devices_error
from packmul._native import Error
from packmul._storage import operators
from packmul._storage.geometry import Geometry
from packmul.tensor.ops.fallback import fall_back
from packmul.tensor.ops.table import are_ordinary, implements
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten


def check_operand(operation: str, what: str, operand: Tensor, weight: Tensor) -> None:
    if operand.device != weight.device:
        raise mixed_devices_error(operation, what, operand.device, weight.device)
    if operand.layout is not torch.strided:
        raise Error(f"{operation}: {what} must be dense, not {operand.layout}.")
    if not operand.dtype == weight.dtype == torch.float64:
        check_dtype(operation, what, operand.dtype)


def check_bias(operation: str, bias: Tensor, weight: Tensor, output: tuple[int, ...]) -> None:
    check_operand(operation, "the bias", bias, weight)
    sizes = zip(reversed(bias.shape), reversed(output), strict=False)
    if bias.ndim > len(output) or any(size != needed and size != 1 for size, needed in sizes):
        raise Error(
            f"{operation}: a bias of shape {list(bias.shape)} does not fit an output of shape "
            f"{list(output)}."
        )


def is_fused(*operands: Tensor | None) -> bool:
    """Whether the kernels take these beside a packed weight."""
    has_types = all(operand is None or operand.dtype in DTYPES for operand in operands)
    return has_types and are_ordinary(*operands)


def sides(
    operation: str, left: Tensor, right: Tensor
) -> tuple[Tensor, PackedTensor, Geometry, bool]:
    """x, a weight and a view m of it, such that `x @ m.mT` is the product, or else its mT."""
    if isinstance(right, PackedTensor):
        x, weight, view, is_swapped = (
            fall_back(operation, left),
            right,
            right._geometry.swapped(),
            False,
        )
    else:
        assert isinstance(left, PackedTensor)
        x, weight, view, is_swapped = right.mT, left, left._geometry, True
    check_operand(operation, "the input", x, weight)
    return x, weight, view, is_swapped


def scale_and_add(
    operation: str, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    """Of two matrices or two batches, whose shapes fit.

    The product is in float32, since it may overflow where the scaled one does not.
    """
    if (dtype := _dense_type(left, right)) is None:
        return NotImplemented
    x, weight, view, is_swapped = sides(operation, left, right)
    bias = fall_back(operation, bias)
    check_bias(operation, bias, weight, (*left.shape[:-1], right.shape[-1]))
    if beta == 0:  # which ignores even NaN
        bias = x.new_zeros(())
    if is_swapped:
        bias = torch.atleast_2d(bias).mT
    if is_fused(x, bias):
        y = operators.scaled_sum(x.float(), weight._storage, view, bias, beta, alpha)
    else:
        dense = fall_back(operation, weight, torch.float32)
        y = torch.add(x.float() @ (dense.mT if is_swapped else dense) * alpha, bias, alpha=beta)
    return (y.mT.contiguous() if is_swapped else y).to(dtype)


def _dense_type(left: Tensor, right: Tensor) -> torch.dtype | None:
    """The type of a product that has a packed factor. None leaves the call to PyTorch."""
    x, weight = (left, right) if isinstance(right, PackedTensor) else (right, left)
    return x.dtype if isinstance(weight, PackedTensor) and x.dtype in DTYPES else None


@implements(aten.mm.default)
def mm(left: Tensor, right: Tensor) -> Tensor:
    return _product("mm", left, right)


@implements(aten.addmm.default)
def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if not isinstance(left, PackedTensor) and not isinstance(right, PackedTensor):
        return NotImplemented
    if alpha == 1 and beta in (0, 1):
        return _product("addmm", left, right, fall_back("addmm", bias) if beta == 1 else None)
    _check_matrices("addmm", left, right)
    return scale_and_add("addmm", bias, left, right, beta, alpha)


@implements(aten.mv.default)
def mv(matrix: Tensor, vector: Tensor) -> Any:
    if vector.ndim != 1:
        return NotImplemented
    return _product("mv", matrix, vector.unsqueeze(1)).squeeze(1)


@implements(aten.addmv.default)
def addmv(
    bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    if vector.ndim != 1 or _dense_type(matrix, vector) is None:
        return NotImplemented
    _check_matrices("addmv", matrix, column := vector.unsqueeze(1))
    check_bias("addmv", bias, matrix, matrix.shape[:1])
    return scale_and_add("addmv", bias.unsqueeze(-1), matrix, column, beta, alpha).squeeze(1)


@implements(aten.mm.out)
def mm_out(left: Tensor, right: Tensor, *, out: Tensor) -> Any:
    if isinstance(out, PackedTensor):
        return NotImplemented
    return store(mm(left, right), out)


@implements(aten.addmm.out)
def addmm_out(*operands: Tensor, out: Tensor, **factors: Any) -> Any:
    if isinstance(out, PackedTensor) or (y := addmm(*operands, **factors)) is NotImplemented:
        return NotImplemented
    return store(y, out)


@implements(aten.addmm_.default)
def addmm_(target: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    if isinstance(target, PackedTensor):
        return NotImplemented
    y = addmm(target, left, right, **factors)
    return y if y is NotImplemented else target.copy_(y)


def store(result: Tensor, out: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _check_matrices(operation: str, left: Tensor, right: Tensor) -> None:
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise Error(f"{operation}: cannot multiply {list(left.shape)} by {list(right.shape)}.")


def _product(operation: str, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    _check_matrices(operation, left, right)
    x, weight, matrix, is_swapped = sides(operation, left, right)
    if bias is not None:
        check_bias(operation, bias, weight, (left.shape[0], right.shape[1]))
        bias = torch.atleast_2d(bias).t() if is_swapped else bias
    if not is_fused(x, bias):
        dense = fall_back(operation, weight, x.dtype)
        dense = dense.t() if is_swapped else dense
        y = x @ dense if bias is None else torch.addmm(bias.to(x.dtype), x, dense)
    elif bias is None or bias.shape == matrix.shape[:1]:
        y = operators.linear(x, weight._storage, matrix, bias)
    elif bias.shape == (1, matrix.shape[0]):
        y = operators.linear(x, weight._storage, matrix, bias[0])
    else:
        bias = bias.t() if is_swapped else bias
        total: Tensor = scale_and_add(operation, bias, left, right)
        return total
    return y.t().contiguous() if is_swapped else y


@implements("packmul::uint8_linear_of")
def uint8_linear(weight: PackedTensor, *arguments: object) -> Tensor:
    return operators.uint8_linear(weight._storage, weight._geometry, *arguments)
