"""The three ways to multiply by a weight that are compared: packmul, ggml and dense PyTorch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch
from torch.nn import functional

import packmul
from packmul import _native
from packmul.bench import ggml, ggml_library
from packmul.bench.memory import copies_beyond_cache, huge_page_bytes
from packmul.bench.timing import Contender, Timing, apart_from_other_threads, race

Precision = Literal["fast", "exact"]

FEW_ROWS = 32
"""Up to this many rows, reading the weight is much of a call, so it has to come from memory."""

FAST_TOLERANCE = 0.02
_FLOAT32_TOLERANCE = 1e-5
_SLOW_CALL_SECONDS = 0.5


def gaussian(rows: int, columns: int, seed: int = 0) -> torch.Tensor:
    """Standard normal float32 values, the same on every run."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def random_weight(shape: tuple[int, int]) -> torch.Tensor:
    """A Gaussian weight, of the size that language models start from."""
    return gaussian(*shape, seed=1) * 0.02


def pack_like(weight: torch.Tensor, fmt: str) -> packmul.PackedTensor:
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


def on_huge_pages(tensor: torch.Tensor, copies: int = 1) -> list[torch.Tensor]:
    """Copies of a dense tensor in the kind of memory that packed weights have."""
    memory = torch.from_numpy(huge_page_bytes(tensor.nbytes * copies)).view(tensor.dtype)
    return list(memory.view(copies, *tensor.shape).copy_(tensor).unbind())


def exact_tolerance(dtype: torch.dtype) -> float:
    """The error allowed to a product that only rounds to `dtype`."""
    return max(torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)


def profiled(weight: torch.Tensor) -> torch.Tensor:
    """A packed weight after its first product, which measures its profile and is not timed."""
    functional.linear(torch.zeros(FEW_ROWS, weight.shape[1]), weight)
    return weight


class Rotation:
    """Copies of a weight, enough that calls on few rows never find theirs in the cache."""

    def __init__(self, make: Callable[[], Any], nbytes: int, rotate: bool) -> None:
        self._copies = [make() for _ in range(copies_beyond_cache(nbytes) if rotate else 1)]
        self._cycle = itertools.cycle(self._copies)

    def for_rows(self, rows: int) -> Iterator[Any]:
        return self._cycle if rows <= FEW_ROWS else itertools.repeat(self._copies[0])


def packed_rotation(weight: torch.Tensor, rotate: bool) -> Rotation:
    return Rotation(lambda: profiled(weight.clone()), weight.nbytes, rotate)


class QuantizedWeight:
    """One quantized weight, as packmul and as ggml hold it.

    With `rotate`, each holds enough copies that calls on few rows never find theirs in the cache.
    """

    def __init__(self, weight: torch.Tensor, fmt: str, rotate: bool) -> None:
        self.packed = packed = pack_like(weight, fmt)
        self.format = fmt
        self.shape = (weight.shape[0], weight.shape[1])
        self._blocks = packed.to_blocks().numpy()
        self.public_bytes = int(self._blocks.nbytes)
        self.copies = copies_beyond_cache(self.public_bytes) if rotate else 1
        self._packed = [profiled(packed.clone() if i else packed) for i in range(self.copies)]
        self._rotation = itertools.cycle(self._packed)
        self._values: torch.Tensor = packed.dequantize().double()

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        """The float64 product with the dequantized weight."""
        return x.double() @ self._values.T

    def packmul_call(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """`F.linear` on `x`. All such calls share one rotation, so none warms another's copy."""
        few = len(x) <= FEW_ROWS
        return _linear(x, self._rotation if few else itertools.repeat(self._packed[0]))

    def packmul_contender(
        self, x: torch.Tensor, reference: torch.Tensor, precision: Precision
    ) -> Contender:
        return Contender(
            f"packmul {self.format} {precision}",
            self.packmul_call(x),
            reference,
            FAST_TOLERANCE if precision == "fast" else exact_tolerance(x.dtype),
            functools.partial(packmul.precision, precision),
        )

    def read_contenders(self) -> list[Contender]:
        """The physical limit: each only reads the tiles, in the same rotation, in its own order."""
        weights = {id(packed): [_weight_of(packed, self.format)] for packed in self._packed}
        words = _weight_of(self.packed, self.format).tiles().view(np.uint32)
        checksum = torch.tensor(int(np.bitwise_xor.reduce(words)))
        threads = torch.get_num_threads()

        def read(pattern: int) -> int:
            return _native.read_each(weights[id(next(self._rotation))], pattern, threads)

        return [
            Contender(f"read pattern {pattern}", functools.partial(read, pattern), checksum, 0)
            for pattern in range(_native.read_patterns)
        ]

    def ggml_contenders(self, x: torch.Tensor, reference: torch.Tensor) -> dict[str, Contender]:
        """One for each buffer type that ggml can multiply this weight from, by that type's name."""
        shared = ggml_library.shares_threads_with_torch()
        return {
            weights.path: Contender(
                f"ggml {self.format} {weights.path}",
                ggml.Linear(weights, x.numpy(), torch.get_num_threads(), len(x) <= FEW_ROWS),
                reference,
                FAST_TOLERANCE,
                contextlib.nullcontext if shared else apart_from_other_threads,
            )
            for weights in self._ggml_weights
        }

    @functools.cached_property
    def _ggml_weights(self) -> list[ggml.Weights]:
        if not ggml.has_format(self.format):
            return []
        return [
            ggml.Weights(self._blocks, self.format, self.shape, path, self.copies)
            for path in ggml.paths(self.format, self.shape)
        ]


class DensePeer:
    """PyTorch's own linear on a dense weight, with activations already in the same dtype."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype, rotate: bool) -> None:
        dense = weight.to(dtype)
        self._weights = on_huge_pages(dense, copies_beyond_cache(dense.nbytes) if rotate else 1)
        self._rotation = itertools.cycle(self._weights)
        self._contenders: dict[int, Contender] = {}
        self._slow_timings: dict[int, Timing] = {}

    def race_against(
        self, others: Sequence[Contender], rows: int, seconds: float
    ) -> tuple[Timing, dict[str, Timing]]:
        """This peer's timing and the others'.

        A dtype that the processor has no instructions for can take seconds a call, so a slow peer
        runs only in its first race of each row count.
        """
        if rows in self._slow_timings:
            return self._slow_timings[rows], race(others, seconds)
        if rows not in self._contenders:
            self._contenders[rows] = self._contender(rows)
        timings = race([*others, self._contenders[rows]], seconds)
        own = timings.pop(self._contenders[rows].name)
        if own.seconds > _SLOW_CALL_SECONDS:
            self._slow_timings[rows] = own
        return own, timings

    def _contender(self, rows: int) -> Contender:
        weight = self._weights[0]
        x = gaussian(rows, weight.shape[1]).to(weight.dtype)
        return Contender(
            f"dense {weight.dtype}",
            _linear(x, self._rotation if rows <= FEW_ROWS else itertools.repeat(weight)),
            x.double() @ weight.double().T,
            exact_tolerance(weight.dtype),
        )


def _weight_of(packed: torch.Tensor, format: str) -> _native.Weight:
    """The tensor's own tiles, also where PyTorch's operators multiply them."""
    tiles = cast(packmul.PackedTensor, packed)._tiles.numpy()
    return _native.Weight.from_tiles(tiles, packmul.format_info(format), *packed.shape)


def _linear(x: torch.Tensor, weights: Iterator[torch.Tensor]) -> Callable[[], torch.Tensor]:
    linear = functional.linear
    return lambda: linear(x, next(weights))
