"""Weights for the tests of devices, with their values as the CPU's decoder gives them."""

import contextlib
import sys
from functools import cache

import torch

import packmul
from packmul.devices import cpu

OUTPUTS, INPUTS = 83, 768


def student_t(*shape):
    return torch.distributions.StudentT(3.0).sample(shape)


def pack(values, format):
    """On the CPU, with its float64 values, which no engine has had a part in."""
    if packmul.format_info(format).is_sparse:
        weight = packmul.sparsify(values, sparsity=0.7)
    else:
        weight = packmul.quantize(values, format)
    stored = cpu.dequantize(weight._storage.readable("test"), torch.float32)
    return weight, stored.view(values.shape).double()


@cache
def _gaussian(format, shape):
    return pack(torch.randn(shape, generator=torch.Generator().manual_seed(1)), format)


def gaussian(format, device, shape=(OUTPUTS, INPUTS)):
    """A weight of its own on the device, and its values on the CPU."""
    weight, values = _gaussian(format, shape)
    return weight.to(device, copy=True), values.clone()


@contextlib.contextmanager
def without_waiting(device):
    """Fails if the host waits for the device within the block."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    waits = sys.modules["stand_in_device"].waits if device.type == "standin" else []
    waits.clear()
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert waits == []
