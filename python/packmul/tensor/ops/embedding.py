"""Row lookups, which decode only the rows asked for."""

from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import DTYPES, mixed_devices_error
from packmul._native import Error
from packmul._storage import operators
from packmul.tensor.ops.table import are_ordinary, implements
from packmul.tensor.packed import PackedTensor


@implements(torch.ops.aten.embedding.default)
def embedding(weight: Tensor, indices: Tensor, *gradient_options: object) -> Any:
    if not isinstance(weight, PackedTensor) or weight.ndim != 2:
        return NotImplemented
    if indices.device != weight.device:
        raise mixed_devices_error("embedding", "the index tensor", indices.device, weight.device)
    if indices.dtype not in (torch.int64, torch.int32):
        raise Error(f"embedding: the indices must be int64 or int32, not {indices.dtype}.")
    return decode_rows(weight, indices) if are_ordinary(indices) else NotImplemented


def decode_rows(weight: PackedTensor, indices: Tensor) -> Tensor:
    """`weight[indices]` as a dense tensor."""
    dtype = weight.dtype if weight.dtype in DTYPES else torch.float32
    return operators.embedding(weight._storage, weight._geometry, indices, dtype).to(weight.dtype)
