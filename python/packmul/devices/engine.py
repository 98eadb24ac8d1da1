"""What a way of computing on a device supplies. `DeviceKernels` builds all else."""

from typing import Protocol

from torch import Tensor

from packmul.devices.weight import DeviceWeight


class Engine(Protocol):
    """Every tensor is plain and on the weight's device, and no weight is empty.

    A `divisor` is float32, with a value for each column. No method waits for the device.
    """

    def slab_bytes(self, weight: DeviceWeight) -> int:
        """The most that a product may decode at a time."""

    def decode(self, weight: DeviceWeight, out: Tensor, divisor: Tensor | None) -> None:
        """Fills a contiguous float matrix with the CPU's float32 values, divided and rounded."""

    def decode_rows(self, weight: DeviceWeight, indices: Tensor, out: Tensor) -> None:
        """The same for some rows. The indices are a contiguous vector of int64."""

    def fused_linear(
        self, x: Tensor, weight: DeviceWeight, bias: Tensor | None, divisor: Tensor | None
    ) -> Tensor | None:
        """`(x / divisor) @ weight.T + bias` for a matrix x, or None if slabs are the better way."""
