"""Packed weights in the state dicts that `torch.distributed` stages or broadcasts.

It would give each a dense tensor of the same shape, and fill that.
"""

from functools import wraps
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packmul._base.internals import LOCAL_TENSOR
from packmul.tensor import PackedTensor


def plug_into_stager(module: ModuleType) -> None:
    original = module.StateDictStager._offload_tensor

    @wraps(original)
    def offload_tensor(stager: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, PackedTensor):
            return tensor.detach().to("cpu", copy=True)
        return original(stager, tensor, *args, **kwargs)

    module.StateDictStager._offload_tensor = offload_tensor


def plug_into_broadcast(module: Any) -> None:
    original = module._broadcast_tensors

    @wraps(original)
    def broadcast_tensors(
        full: dict[str, Any],
        local: dict[str, Any],
        keys: list[str],
        device: torch.device,
        pg: Any = None,
    ) -> None:
        # Only the targets are known to all ranks.
        packed = [key for key in keys if _is_packed(local.get(key))]
        for key in packed:
            message = [full[key].detach() if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(message, 0, pg)
            module._distribute_state_dict({key: message[0]}, local, device, pg)
        if dense := [key for key in keys if key not in packed]:
            original(full, local, dense, device, pg)

    module._broadcast_tensors = broadcast_tensors


def _is_packed(value: object) -> bool:
    return isinstance(getattr(value, LOCAL_TENSOR, value), PackedTensor)
