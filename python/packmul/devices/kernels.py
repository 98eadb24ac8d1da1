"""What a storage computes with, and which engine that is for a format on a device."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from packmul._base.internals import DisableAutocast, DisableTorchDispatch
from packmul._native import Format
from packmul.devices import cuda, is_torch_forced
from packmul.devices.device_kernels import DeviceKernels, Engine
from packmul.devices.weight import MatrixAdditions


class Kernels(Protocol):
    """The module `cpu` with a `Weight`, or a `DeviceKernels` with a `DeviceWeight`."""

    def is_plain(self, tensor: Tensor) -> bool: ...

    def with_additions(self, weight: Any, additions: MatrixAdditions) -> Any: ...

    def dequantize(self, weight: Any, dtype: torch.dtype) -> Tensor: ...

    def dequantize_rows(self, weight: Any, indices: Tensor, dtype: torch.dtype) -> Tensor: ...

    @property
    def linear(self) -> Callable[..., Tensor]: ...

    @property
    def interleaved_linear(self) -> Callable[..., Tensor]: ...

    @property
    def uint8_linear(self) -> Callable[..., Tensor]: ...


@cache
def kernels_for(device: torch.device, format: Format) -> DeviceKernels:
    """Asked when tiles arrive on the device, so that no product has to wait for the answer."""
    with DisableTorchDispatch(), DisableAutocast():
        native = None if is_torch_forced() else cuda.engine_for(device, format)
        return DeviceKernels(native or _plain_engine(device, format), device)


def _plain_engine(device: torch.device, format: Format) -> Engine:
    from packmul.devices.plain import decoders, engine  # the CPU's kernels need none of this

    decoders.decoder_for(format, torch.empty(0, device=device))  # sends its tables now
    return engine
