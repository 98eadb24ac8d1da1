"""Block-sparse int8 weights."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from packmul._base.tensors import as_numbers
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.devices import cpu
from packmul.integer import has_int8_codes, int8_codes
from packmul.quantizers import as_matrix, values_to_pack
from packmul.tensor import PackedTensor

Scale = Literal["row", "tensor"] | float | Tensor


def sparsify(
    weight: Tensor,
    block: Sequence[int] = (1, 4),
    sparsity: float | None = None,
    *,
    importance: Tensor | None = None,
    scale: Scale = "row",
) -> PackedTensor:
    """Prunes a weight in blocks, quantizes it to int8, and stores only what is not zero.

    Args:
        weight: floats, a packed tensor, or torch.int8 codes together with their `scale`.
        block: the outputs and the inputs in a block. They need not divide the weight's.
        sparsity: the share of blocks to drop, weakest first. None keeps the zeros as they are.
        importance: the mean square of each input channel on calibration data. Blocks then rank
            by their weights times the size of the activations that those meet.
        scale: "row" or "tensor" to choose one for each, or the scales themselves.

    Returns:
        A tensor in `sparse_int8`, or in `int8` if too few values are zero for that to pay.
    """
    # Other scales than its own would only add error to a weight that is in int8 already.
    if isinstance(scale, str) and scale == "row" and has_int8_codes(weight):
        _, own = int8_codes(weight)
        scale = own if (own >= 0).all() else scale
    is_codes = isinstance(weight, Tensor) and weight.dtype == torch.int8
    if is_codes and isinstance(scale, str):
        raise Error("sparsify: int8 codes need their scale, as a number or one for each row.")
    values = values_to_pack("sparsify", weight.float() if is_codes else weight)
    matrix = as_matrix(values)
    scales = _checked_scales(scale, len(matrix))
    if is_codes and scales is not None:
        matrix = matrix * scales.nan_to_num(0, 0, 0)[:, None]
    packed = cpu.sparsify(
        matrix,
        checked_block(block),
        checked_sparsity(sparsity),
        None if importance is None else _vector("the importance", importance),
        scale == "tensor" if scales is None else scales,
    )
    dtype = torch.float32 if is_codes else weight.dtype
    storage = Storage.of_weight(packed, None, weight.device)
    return PackedTensor._wrap(storage, Geometry.contiguous(values.shape), dtype)


def checked_block(block: Sequence[int]) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, block)
    except (TypeError, ValueError):
        rows = columns = 0
    if not 1 <= min(rows, columns) <= max(rows, columns) < 2**63:
        raise Error(f"sparsify: a block is two positive integers, such as (1, 4), not {block!r}.")
    return rows, columns


def checked_sparsity(sparsity: float | None) -> float:
    if sparsity is None:
        return 0.0
    if not isinstance(sparsity, Real) or isinstance(sparsity, bool) or not 0 <= sparsity <= 1:
        raise Error(f"sparsify: the sparsity is a share from 0 to 1, or None, not {sparsity!r}.")
    return float(sparsity)


def _checked_scales(scale: Scale, rows: int) -> Tensor | None:
    if isinstance(scale, str):
        if scale not in ("row", "tensor"):
            raise Error(f"sparsify: the scale is 'row', 'tensor' or numbers, not {scale!r}.")
        return None
    scales = _vector("the scale", scale)
    if len(scales) not in (1, rows):
        raise Error(f"sparsify: the scale has {len(scales)} values for a weight of {rows} rows.")
    return scales.expand(rows)


def _vector(what: str, numbers: object) -> Tensor:
    return as_numbers("sparsify", what, numbers).float().reshape(-1)
