"""Large weights on a device, and the ways to multiply by them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

import packmul
from packmul.bench import memory
from packmul.bench.contenders import (
    FAST_TOLERANCE,
    FEW_ROWS,
    Precision,
    exact_tolerance,
)
from packmul.bench.device import peers
from packmul.bench.repeated import DrawnWeight, Repeated
from packmul.bench.timing import Contender
from packmul.devices import plain
from packmul.devices.products import DeviceKernels
from packmul.devices.weight import DeviceWeight

Entry = tuple[Contender, int]
"""A contender, and the copies of the weight that it rotates through."""


class OnDevice(Repeated):
    def __init__(self, shape: tuple[int, int], device: torch.device, cache_bytes: int) -> None:
        super().__init__(shape)
        self.device, self._cache_bytes = device, cache_bytes

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """On the device, and enough to fill its cache several times."""
        first = tensor.to(self.device)
        count = memory.copies_beyond_cache(first.nbytes, self._cache_bytes)
        return [first, *(first.clone() for _ in range(count - 1))]

    def entry(
        self,
        name: str,
        multiply: Callable[[Tensor, Any], Tensor],
        x: Tensor,
        copies: list[Any],
        few: Tensor,
        tolerance: float = FAST_TOLERANCE,
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> Entry:
        copies = copies if len(x) <= FEW_ROWS else copies[:1]
        rotation = itertools.cycle(copies)
        contender = self.contender(name, lambda: multiply(x, next(rotation)), x, few)
        return dataclasses.replace(contender, tolerance=tolerance, context=context), len(copies)


class Dense:
    def __init__(self, source: OnDevice) -> None:
        self._source, self._few = source, source.few.bfloat16()
        self._copies = source.copies(self._few[source.order])

    def entry(self, x: Tensor) -> Entry:
        return self._source.entry("dense bf16", functional.linear, x, self._copies, self._few)


class Quantized:
    def __init__(self, source: OnDevice, name: str) -> None:
        self._source, self.format = source, name
        drawn = DrawnWeight(source, name)
        self._few, self._blocks, self._whole = drawn.few, drawn.blocks, drawn.packed
        self.nbytes = self._whole._tiles.nbytes
        self._copies: dict[torch.dtype, list[Tensor]] = {}

    def packmul_entry(self, x: Tensor, precision: Precision) -> Entry:
        return self._source.entry(
            f"packmul {self.format}",
            functional.linear,
            x,
            self._packed(x.dtype),
            self._few,
            FAST_TOLERANCE if precision == "fast" else exact_tolerance(x.dtype),
            functools.partial(packmul.precision, precision),
        )

    def plain_entry(self, x: Tensor) -> Entry:
        """packmul's own PyTorch operators, whichever path the device takes."""
        kernels, format = DeviceKernels(plain.engine, x.device), packmul.format_info(self.format)
        weights = [
            DeviceWeight.whole(
                cast(packmul.PackedTensor, it)._tiles, format, *self._source.shape, 1
            )
            for it in self._packed(x.dtype)
        ]
        multiply = functools.partial(kernels.linear, bias=None)
        return self._source.entry(f"plain {self.format}", multiply, x, weights, self._few)

    def diffusers_entries(self, x: Tensor) -> list[Entry]:
        """It decodes in float16, or straight to the type of x. None for a format that it lacks."""
        if not peers.has_format(self.format):
            return []
        constants = peers.KeptConstants() if x.is_cuda else contextlib.nullcontext()
        return [
            self._source.entry(
                f"diffusers {self.format} in {dtype or torch.float16}",
                functools.partial(peers.linear, name=self.format, dtype=dtype),
                x,
                self._public_copies,
                self._few,
                context=lambda: constants,
            )
            for dtype in (None, x.dtype)
        ]

    def _packed(self, dtype: torch.dtype) -> list[Tensor]:
        if dtype not in self._copies:
            self._copies[dtype] = self._source.copies(self._whole.to(dtype))
        return self._copies[dtype]

    @functools.cached_property
    def _public_copies(self) -> list[Tensor]:
        return self._source.copies(self._blocks)
