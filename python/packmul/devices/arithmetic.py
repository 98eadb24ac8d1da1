"""What PyTorch's matmul does with each float type on a device."""

import torch


def has_quick_bfloat16(device: torch.device) -> bool:
    """Whether matrix units multiply it several times as fast as float32."""
    if device.type != "cuda":
        return device.type == "xpu"
    return torch.cuda.get_device_capability(device)[0] >= (9 if torch.version.hip else 8)


def exact_float_type(device: torch.device) -> torch.dtype:
    """float32, unless the program has allowed matmul to round that to TF32 or bfloat16.

    That setting belongs to all threads, so a product must not change it.
    """
    settings = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    is_rounded = settings is not None and settings.matmul.fp32_precision in ("tf32", "bf16")
    return torch.float64 if is_rounded else torch.float32
