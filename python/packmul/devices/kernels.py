"""What a storage computes with."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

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
