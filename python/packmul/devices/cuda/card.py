"""Calls the extension's kernels on one GPU, on the caller's current stream."""

from collections.abc import Callable
from typing import Any

import torch

from packmul._base.internals import current_raw_stream, exchange_device, maybe_exchange_device


class Card:
    def __init__(self, kernels: Any, device: torch.device) -> None:
        self.kernels, self.device, self.index = kernels, device, device.index
        #: What failed its first trial here, and so runs in PyTorch's operators.
        self.rejected: list[str] = []

    def launch(self, kernel: Callable[..., None], *arguments: object) -> None:
        """The kernel also gets the device and the stream."""
        index = self.index
        previous = exchange_device(index)
        try:
            kernel(*arguments, index, current_raw_stream(index))
        finally:
            if previous != index:
                maybe_exchange_device(previous)
