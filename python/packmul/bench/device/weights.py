"""Large weights on a device, made quickly from a few rows, and the ways to multiply by them."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

import packmul
from packmul.bench import memory
from packmul.bench.contenders import FEW_ROWS, Precision, exact_tolerance, pack_like, random_weight
from packmul.bench.device import peers
from packmul.bench.timing import Contender
from packmul.devices import plain
from packmul.devices.products import DeviceKernels
from packmul.devices.weight import DeviceWeight

_DISTINCT_ROWS = 64
_CHECKED_ROWS = 8
_TOLERANCE = 0.02

Entry = tuple[Contender, int]
"""A contender, and the copies of the weight that it rotates through."""


class Repeated:
    """A weight whose rows are drawn from a few. To quantize all would outlast the timing."""

    def __init__(self, shape: tuple[int, int], device: torch.device, cache_bytes: int) -> None:
        self.shape, self.device, self._cache_bytes = shape, device, cache_bytes
        self.few = random_weight((_DISTINCT_ROWS, shape[1]))
        generator = torch.Generator().manual_seed(0)
        self.order = torch.randint(_DISTINCT_ROWS, shape[:1], generator=generator)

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
        tolerance: float = _TOLERANCE,
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> Entry:
        """All outputs of some rows of x are checked against `few`, the distinct rows' values."""
        copies = copies if len(x) <= FEW_ROWS else copies[:1]
        rotation = itertools.cycle(copies)
        checked = slice(None, None, -(-len(x) // _CHECKED_ROWS))
        reference = (x[checked].cpu().double() @ few.double().T)[:, self.order]
        contender = Contender(
            name,
            lambda: multiply(x, next(rotation)),
            reference,
            tolerance,
            context,
            lambda y: y[checked].cpu(),
        )
        return contender, len(copies)


class Dense:
    def __init__(self, source: Repeated) -> None:
        self._source, self._few = source, source.few.bfloat16()
        self._copies = source.copies(self._few[source.order])

    def entry(self, x: Tensor) -> Entry:
        return self._source.entry("dense bf16", functional.linear, x, self._copies, self._few)


class Quantized:
    def __init__(self, source: Repeated, name: str) -> None:
        self._source, self.format = source, name
        few = pack_like(source.few, name)
        self._few = few.dequantize()
        is_sparse = packmul.format_info(name).is_sparse
        if is_sparse:
            few = packmul.quantize(self._few, "int8")
        self._blocks = few.to_blocks()[source.order]
        whole = packmul.from_blocks(self._blocks, "int8" if is_sparse else name, source.shape)
        self._whole = packmul.sparsify(whole) if is_sparse else whole
        self.nbytes = self._whole._tiles.nbytes
        self._copies: dict[torch.dtype, list[Tensor]] = {}

    def packmul_entry(self, x: Tensor, precision: Precision) -> Entry:
        return self._source.entry(
            f"packmul {self.format}",
            functional.linear,
            x,
            self._packed(x.dtype),
            self._few,
            _TOLERANCE if precision == "fast" else exact_tolerance(x.dtype),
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
