"""Products of operands on a GPU's bfloat16 units, where that rounds nothing."""

import torch
from torch import Tensor

from packmul.operands.cuda import CudaOperands


def multiply(
    gpu: CudaOperands,
    a: list[Tensor],
    a_element: str,
    a_sizes: list[int],
    b: list[Tensor],
    b_element: str,
    b_sizes: list[int],
    transpose_a: bool,
    transpose_b: bool,
) -> Tensor | None:
    """In float32, or None if bfloat16 cannot hold a factor."""
    if not (
        _fits(a, a_element, a_sizes, not transpose_a) and _fits(b, b_element, b_sizes, transpose_b)
    ):
        return None
    left, left_scales = _split(gpu, a, a_element, a_sizes)
    right, right_scales = _split(gpu, b, b_element, b_sizes)
    left, right = left.t() if transpose_a else left, right.t() if transpose_b else right
    product = torch.mm(left, right, out_dtype=torch.float32)
    for scales, shape in ((left_scales, (-1, 1)), (right_scales, (1, -1))):
        if scales is not None:
            product *= scales.reshape(shape)
    return product


def _fits(parts: list[Tensor], element: str, sizes: list[int], sums_columns: bool) -> bool:
    """Float32 scales must multiply the sums, so they may not change along one."""
    if 0 in sizes:
        return False
    if not element:
        return parts[0].dtype == torch.bfloat16
    if parts[1].dtype != torch.float32:
        return parts[1].dtype == torch.uint8 or element == "e2m1"
    rows, columns, height, width = sizes if sums_columns else (*sizes[1::-1], *sizes[:1:-1])
    return len(parts) == 2 and width >= columns and (height == 1 or height >= rows)


def _split(
    gpu: CudaOperands, parts: list[Tensor], element: str, sizes: list[int]
) -> tuple[Tensor, Tensor | None]:
    """Exact values, and what still multiplies their sums."""
    if not element:
        return parts[0], None
    codes, scales, *tensor_scale = parts
    rest = tensor_scale[0] if tensor_scale else None
    if scales.dtype == torch.float32:
        rest, scales, sizes = scales, scales.new_ones(1, 1), sizes[:2] * 2
    return gpu.dequantize([codes, scales], element, sizes, torch.bfloat16), rest
