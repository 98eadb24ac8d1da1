"""The error for operands on different devices."""

import torch

from packmul._native import Error


class MixedDevicesError(Error, RuntimeError):
    """Also a RuntimeError, which is what PyTorch raises and callers catch."""


def mixed_devices_error(
    operation: str, what: str, device: torch.device, of_weight: torch.device
) -> MixedDevicesError:
    return MixedDevicesError(
        f"{operation}: {what} is on {device}, but the weight is on {of_weight}. "
        "Expected all tensors to be on the same device."
    )
