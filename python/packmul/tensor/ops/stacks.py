"""Products with stacks of matrices, as mixtures of experts and broadcasting make them."""

from typing import Any

import torch
from torch import Tensor

from packmul._native import Error
from packmul._storage import operators
from packmul.tensor.ops.matmul import is_fused, scale_and_add, sides, store
from packmul.tensor.ops.table import are_ordinary, implements
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten


def _check_batches(operation: str, left: Tensor, right: Tensor) -> None:
    if left.ndim != 3 or right.ndim != 3 or left.shape[::2] != right.shape[:2]:
        raise Error(f"{operation}: cannot multiply {list(left.shape)} by {list(right.shape)}.")


@implements(aten.bmm.default)
def bmm(left: Tensor, right: Tensor) -> Any:
    _check_batches("bmm", left, right)
    x, weight, batch, is_swapped = sides("bmm", left, right)
    if not is_fused(x):
        return NotImplemented
    if batch.strides[0] == 0:  # matmul expands a matrix when it cannot merge x's dimensions
        y = operators.linear(x, weight._storage, batch.selected(0), None)
    else:
        y = operators.batched_linear(x, weight._storage, batch)
    return y.mT.contiguous() if is_swapped else y


@implements(aten.bmm.out)
def bmm_out(left: Tensor, right: Tensor, *, out: Tensor) -> Any:
    if isinstance(out, PackedTensor) or (y := bmm(left, right)) is NotImplemented:
        return NotImplemented
    return store(y, out)


@implements(aten.baddbmm.default)
def baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    _check_batches("baddbmm", left, right)
    return scale_and_add("baddbmm", bias, left, right, beta, alpha)


# transformers has an operator of its own for where PyTorch's cannot be compiled.
@implements("aten::_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    stack, other = (right, left) if isinstance(right, PackedTensor) else (left, right)
    if not isinstance(stack, PackedTensor) or stack.ndim != 3:
        return NotImplemented
    if bias is not None or out_dtype not in (None, other.dtype):
        return NotImplemented
    if offs is None:
        return bmm(left, right) if other.ndim == 3 else NotImplemented
    if other.ndim != 2 or left.shape[-1] != right.shape[-2]:
        raise Error(f"grouped_mm: cannot multiply {list(left.shape)} by {list(right.shape)}.")
    if offs.shape != stack.shape[:1] or offs.dtype not in (torch.int32, torch.int64):
        raise Error(
            f"grouped_mm: {len(stack)} matrices need as many integer offsets, not {offs.dtype} "
            f"{list(offs.shape)}."
        )
    x, weight, view, is_swapped = sides("grouped_mm", left, right)
    if not is_fused(x) or not are_ordinary(offs):
        return NotImplemented
    y = operators.grouped_linear(x, weight._storage, view, offs)
    return y.t().contiguous() if is_swapped else y


@implements("transformers::grouped_mm_fallback_backward")
def grouped_mm_backward(x: Tensor, stack: Tensor, offs: Tensor, gradient: Tensor) -> Any:
    if not isinstance(stack, PackedTensor) or stack.requires_grad:
        return NotImplemented
    unused = gradient.new_zeros(()).expand(stack.shape)
    return grouped_mm(gradient, stack.mT, offs), unused
