"""Which engine computes with a format on a device."""

from functools import cache

import torch

from packmul._base.internals import DisableAutocast, DisableTorchDispatch
from packmul._native import Format
from packmul.devices import cuda, is_torch_forced
from packmul.devices.device_kernels import DeviceKernels
from packmul.devices.engine import Engine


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
