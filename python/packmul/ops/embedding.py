"""Row lookups, which decode only the rows asked for."""

from typing import Any

import torch
from torch import Tensor

from packmul import _kernels
from packmul._native import Error
from packmul.ops.table import can_use_kernels, implements
from packmul.tensor import PackedTensor


@implements(torch.ops.aten.embedding.default)
def embedding(weight: Tensor, indices: Tensor, *gradient_options: object) -> Any:
    if not isinstance(weight, PackedTensor) or weight._rectangle is None:
        return NotImplemented
    if indices.device != weight.device:
        raise Error(
            f"embedding: the indices are on {indices.device}, but the weight is on {weight.device}."
        )
    if indices.dtype not in (torch.int64, torch.int32):
        raise Error(f"embedding: the indices must be int64 or int32, not {indices.dtype}.")
    if not can_use_kernels(indices):
        return NotImplemented
    table = weight._weight("embedding", weight._rectangle)
    return _kernels.dequantize_rows(table, indices, weight.dtype)
