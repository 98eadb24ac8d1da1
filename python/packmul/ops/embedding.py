"""Row lookups, which decode only the rows asked for."""

from typing import Any

import torch
from torch import Tensor

from packmul import _kernels
from packmul._geometry import row_sets
from packmul._native import Error
from packmul.ops.table import can_use_kernels, implements
from packmul.tensor import PackedTensor


@implements(torch.ops.aten.embedding.default)
def embedding(weight: Tensor, indices: Tensor, *gradient_options: object) -> Any:
    if not isinstance(weight, PackedTensor) or weight.ndim != 2:
        return NotImplemented
    if indices.device != weight.device:
        raise Error(
            f"embedding: the indices are on {indices.device}, but the weight is on {weight.device}."
        )
    if indices.dtype not in (torch.int64, torch.int32):
        raise Error(f"embedding: the indices must be int64 or int32, not {indices.dtype}.")
    if not can_use_kernels(indices):
        return NotImplemented
    return decode_rows("embedding", weight, indices)


def decode_rows(operation: str, weight: PackedTensor, indices: Tensor) -> Tensor:
    """`weight[indices]` as a dense tensor."""
    storage, geometry = weight._storage, weight._geometry
    if len(rectangles := row_sets(geometry, storage.columns)) == 1:
        table = weight._weight(operation, rectangles[0])
        return _kernels.dequantize_rows(table, indices, weight.dtype)
    wanted, places = indices.unique(return_inverse=True)
    rows = indices.new_empty((len(wanted), *weight.shape[1:]), dtype=weight.dtype)
    for place, index in enumerate(wanted.tolist()):
        if not 0 <= index < weight.shape[0]:
            raise Error(
                f"{operation}: index {index} is out of range for a weight of "
                f"{weight.shape[0]} rows."
            )
        rows[place] = storage.values(operation, geometry.narrowed(index, 1), weight.dtype)[0]
    return rows[places]
