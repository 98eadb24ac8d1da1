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
    Precision,
    exact_tolerance,
    gaussian,
)
from packmul.bench.device import peers
from packmul.bench.repeated import DrawnWeight, Repeated
from packmul.bench.timing import Contender
from packmul.devices import plain
from packmul.devices.products import DeviceKernels
from packmul.devices.weight import DeviceWeight

Entry = tuple[Contender, int]
"""A contender, and the copies of the weight that it rotates through."""

# With more rows, a GPU's product takes as long whether or not the weight is in its cache.
_MOST_ROTATED_ROWS = 512


class OnDevice(Repeated):
    def __init__(self, shape: tuple[int, int], device: torch.device, cache_bytes: int) -> None:
        super().__init__(shape)
        self.device, self._cache_bytes = device, cache_bytes
        # Small beside the products, which it would otherwise hide from the check.
        self.bias = (gaussian(1, shape[0])[0] / 8).bfloat16().to(device)

    def repeated(self, few: Tensor) -> list[Tensor]:
        """Copies of the whole weight whose distinct rows these are."""
        rows = few.view(torch.uint8).to(self.device)[self.order.to(self.device)]
        return self.copies(rows.view(few.dtype))

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """On the device, and enough to fill its cache several times."""
        first = tensor.to(self.device)
        count = memory.copies_beyond_cache(first.nbytes, self._cache_bytes)
        return [first, *(first.clone() for _ in range(count - 1))]

    def entry(
        self,
        name: str,
        multiply: Callable[..., Tensor],
        x: Tensor,
        copies: list[Any],
        few: Tensor,
        tolerance: float = FAST_TOLERANCE,
        context: Callable[[], Any] = contextlib.nullcontext,
        has_bias: bool = False,
    ) -> Entry:
        copies = copies if len(x) <= _MOST_ROTATED_ROWS else copies[:1]
        rotation, bias = itertools.cycle(copies), [self.bias.to(x.dtype)] if has_bias else []
        contender = self.contender(name, lambda: multiply(x, next(rotation), *bias), x, few)
        reference = contender.reference + self.bias.cpu() * has_bias
        changed = dataclasses.replace(
            contender, reference=reference, tolerance=tolerance, context=context
        )
        return changed, len(copies)


class Dense:
    def __init__(self, source: OnDevice) -> None:
        self._source, self._few = source, source.few.bfloat16()
        self._copies = source.repeated(self._few)

    def entry(self, x: Tensor) -> Entry:
        return self._source.entry(
            "dense bf16", functional.linear, x, self._copies, self._few, has_bias=True
        )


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
            has_bias=True,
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
        return self._source.entry(
            f"plain {self.format}", kernels.linear, x, weights, self._few, has_bias=True
        )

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
                has_bias=True,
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
