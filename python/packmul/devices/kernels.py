"""What a storage computes with."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor


class Kernels(Protocol):
    """The module `cpu` with a `Weight`, or a `DeviceKernels` with a `DeviceWeight`."""

    def is_plain(self, tensor: Tensor) -> bool: ...

    def dequantize(self, weight: Any, dtype: torch.dtype) -> Tensor: ...

    def dequantize_rows(self, weight: Any, indices: Tensor, dtype: torch.dtype) -> Tensor: ...

    @property
    def linear(self) -> Callable[..., Tensor]: ...

    @property
    def transposed_linear(self) -> Callable[..., Tensor]: ...

    @property
    def low_rank_linear(self) -> Callable[..., Tensor]: ...

    @property
    def transposed_low_rank_linear(self) -> Callable[..., Tensor]: ...

    @property
    def interleaved_linear(self) -> Callable[..., Tensor]: ...

    @property
    def uint8_linear(self) -> Callable[..., Tensor]: ...
