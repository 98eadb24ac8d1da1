"""The weights that benchmarks multiply by, their copies, and the results that they must give."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import packmul
from packmul.bench import memory
from packmul.bench.machine import Machine
from packmul.bench.timing import Contender

FEW_ROWS = 32
"""Up to this many rows, reading the weight is much of a call, so it has to come from memory."""

FAST_TOLERANCE = 0.02
_FLOAT32_TOLERANCE = 1e-5
# With more rows, a GPU's product takes as long whether or not the weight is in its cache.
_FEW_ROWS_ON_DEVICES = 512
_CHECKED_ROWS = 8

_Kept = TypeVar("_Kept")


def gaussian(rows: int, columns: int, seed: int = 0) -> Tensor:
    """Standard normal float32 values, the same on every run."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def random_weight(shape: tuple[int, int]) -> Tensor:
    """A Gaussian weight, of the size that language models start from."""
    return gaussian(*shape, seed=1) * 0.02


def pack_like(weight: Tensor, fmt: str) -> packmul.PackedTensor:
    """`weight` quantized or, in a codebook format, random blocks of like size.

    A codebook's entries are then all equally likely, which is the worst case for the cache. A
    sparse weight has 80% zeros.
    """
    info = packmul.format_info(fmt)
    if info.is_sparse:
        return packmul.sparsify(weight, sparsity=0.8)
    if info.levels or info.block_values == 1:
        packed = packmul.quantize(weight, fmt)
        # Peers get only the blocks, which hold no scale of the whole tensor.
        return packed if packed.scale == 1 else packed.scaled(1 / packed.scale)
    rng = np.random.default_rng(0)
    pool = rng.integers(0, 256, (1 << 15, info.block_bytes), dtype=np.uint8)
    values = packmul.from_blocks(pool, fmt, (len(pool), info.block_values)).dequantize()
    sizes = values.square().mean(1).sqrt() / weight.std()
    pool = pool[((sizes > 0.5) & (sizes < 2)).numpy()]
    count = weight.numel() // info.block_values
    return packmul.from_blocks(rng.choice(pool, count), fmt, weight.shape)


def exact_tolerance(dtype: torch.dtype) -> float:
    """The error allowed to a product that only rounds to `dtype`."""
    return max(torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)


def checked_rows(rows: int) -> slice:
    """The step is odd, so that the rows lie at different places of a kernel's tile."""
    return slice(None, None, -(-rows // _CHECKED_ROWS) | 1)


@dataclasses.dataclass(eq=False)
class Weight:
    """A packed or dense weight.

    To quantize a large one would outlast the timing, so its rows may be drawn from fewer.
    """

    machine: Machine
    format: str
    distinct: Any
    order: Tensor | None = None
    """Which of the distinct rows each row is."""
    bias: Tensor | None = None
    rotates: bool = True
    _kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def tensor(self) -> Any:
        if self.order is None:
            return self.distinct
        if not isinstance(self.distinct, packmul.PackedTensor):
            return self.distinct.view(torch.uint8)[self.order].view(self.distinct.dtype)
        if packmul.format_info(self.format).is_sparse:  # Its rows have no blocks of their own.
            codes = packmul.quantize(self.distinct.dequantize(), "int8")
            return packmul.sparsify(Weight(self.machine, "int8", codes, self.order).tensor)
        shape = len(self.order), self.distinct.shape[1]
        return packmul.from_blocks(self.blocks, self.format, shape)

    @functools.cached_property
    def blocks(self) -> Any:
        return self.distinct.to_blocks()[slice(None) if self.order is None else self.order]

    @functools.cached_property
    def values(self) -> Tensor:
        """Of the distinct rows, in float64."""
        is_packed = isinstance(self.distinct, packmul.PackedTensor)
        return Tensor.double(self.distinct.dequantize() if is_packed else self.distinct)

    def kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """What a peer makes of this weight, made once."""
        if key not in self._kept:
            self._kept[key] = make()
        found: _Kept = self._kept[key]
        return found

    def copies(self, rows: int, nbytes: int | None = None) -> int:
        """So many that calls on few rows never find theirs in the cache."""
        few = FEW_ROWS if self.machine.device == "cpu" else _FEW_ROWS_ON_DEVICES
        if rows > few or not self.rotates:
            return 1
        cache_bytes = self.machine.last_level_cache_bytes
        return memory.copies_beyond_cache(nbytes or self.tensor.nbytes, cache_bytes)

    def contender(
        self,
        name: str,
        run: Callable[[], Any],
        x: Tensor,
        tolerance: float = FAST_TOLERANCE,
        values: Callable[[Any], Tensor] = torch.as_tensor,
        **options: Any,
    ) -> Contender:
        """`run` must give the product with `x`. All the outputs of some rows are checked."""
        rows = checked_rows(len(x))
        reference = x.cpu()[rows].double() @ self.values.T
        if self.order is not None:
            reference = reference[:, self.order]
        if self.bias is not None:
            reference += self.bias.cpu()
        return Contender(
            name, run, reference, tolerance, values=lambda y: values(y)[rows].cpu(), **options
        )

    def product(
        self,
        name: str,
        x: Tensor,
        multiply: Callable[..., Any] = functional.linear,
        prepack: Callable[[], Any] | None = None,
        key: Hashable = None,
        nbytes: int | None = None,
        **options: Any,
    ) -> Contender:
        """Calls `multiply` with x, the next copy of the weight, and the bias if there is one.

        A peer with a layout of its own gives `prepack`, which makes one copy, of `nbytes`. Products
        with the same `key` share one rotation, so that none warms another's copy.
        """
        count = self.copies(len(x), nbytes)

        def make() -> Any:
            copies = [prepack() for _ in range(count)] if prepack else self.clones(x.dtype, count)
            return itertools.cycle(copies)

        rotation = self.kept((key or (name if prepack else x.dtype), count), make)
        bias = () if self.bias is None else (self.bias.to(x.dtype),)
        return self.contender(
            name, lambda: multiply(x, next(rotation), *bias), x, copies=count, **options
        )

    def packed_product(
        self, x: Tensor, precision: Any = "fast", name: str = "packmul"
    ) -> Contender:
        tolerance = FAST_TOLERANCE if precision == "fast" else exact_tolerance(x.dtype)
        mode = functools.partial(packmul.precision, precision)
        return self.product(name, x, tolerance=tolerance, context=mode)

    def clones(self, dtype: torch.dtype, count: int) -> list[Tensor]:
        first = self.tensor.to(dtype).to(self.machine.device)
        if first.is_cpu and not isinstance(first, packmul.PackedTensor):
            return memory.on_huge_pages(first, count)
        copies = [first, *(first.clone() for _ in range(count - 1))]
        if first.is_cpu:
            # A weight's first product measures its profile. Like a repacking, that is not timed.
            for copy in copies:
                functional.linear(torch.zeros(FEW_ROWS, first.shape[1], dtype=dtype), copy)
        return copies
