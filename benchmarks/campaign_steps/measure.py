"""Times the cells of one shape. packmul and ggml both run several products in one call from C++."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import packmul
from campaign_steps.results import MANY_ROWS, Cell, is_of_floats
from packmul import _native
from packmul.bench import ggml, ggml_library, memory
from packmul.bench.contenders import FEW_ROWS, gaussian, on_huge_pages
from packmul.bench.repeated import DrawnWeight, Repeated
from packmul.bench.timing import Contender, apart_from_other_threads, race

_MOST_PRODUCTS_A_CALL = 16
_VALUES_A_CALL = 1 << 27
_SLOW_DENSE_SECONDS = 0.05
# A path of ggml that is so much slower than another on many rows is not tried on more.
_HOPELESS = 1.5


@dataclasses.dataclass(frozen=True)
class Settings:
    rows: Sequence[int]
    seconds: float
    patience: float
    """A call that takes longer is timed once."""
    with_ggml: bool
    with_dense: bool


class ShapeRun:
    """The activations, outputs and dense peer that all formats of a shape share."""

    def __init__(self, shape: tuple[int, int], settings: Settings) -> None:
        self._settings, self._source = settings, Repeated(shape)
        (self._x,) = on_huge_pages(gaussian(max(settings.rows), shape[1]))
        self._y = self._outputs(torch.float32)
        self._slow_dense: dict[int, float] = {}

    def measure(self, name: str) -> Iterator[Cell]:
        weight = DrawnWeight(self._source, name)
        size, shape = weight.packed._tiles.nbytes, self._source.shape
        count = 1
        if min(self._settings.rows) <= FEW_ROWS:
            count = math.ceil(memory.copies_beyond_cache(size) / self._products(1))
            count *= self._products(1)
        tiles = on_huge_pages(weight.packed._tiles, count)
        info = packmul.format_info(name)
        ours = [_native.Weight.from_tiles(it.numpy(), info, *shape) for it in tiles]
        # A weight's first product measures its profile. Like ggml's repacking, that is not timed.
        x, y = _fields(self._x[:FEW_ROWS]), _fields(self._y[:FEW_ROWS])
        _native.multiply_by_each(ours, x, y, torch.get_num_threads())
        has_peer = self._settings.with_ggml and ggml.has_format(name)
        theirs = [
            ggml.Weights(weight.blocks.numpy(), name, shape, path, count)
            for path in (ggml.paths(name, shape) if has_peer else [])
        ]
        for rows in self._settings.rows:
            times = self._race(rows, ours, theirs, weight.few)
            best = min((times[it.path] for it in theirs), default=None)
            if best and rows > FEW_ROWS:
                theirs = [it for it in theirs if times[it.path] < _HOPELESS * best]
            reads = [seconds for key, seconds in times.items() if key.startswith("read")]
            yield Cell(
                name,
                *shape,
                rows,
                size,
                packmul=times["packmul"],
                ggml=best,
                dense_bf16=times.get("dense", self._slow_dense.get(rows)),
                read=min(reads, default=None),
                peak=times.get("peak"),
                one_thread=times.get("one thread"),
                peak_on_one_thread=times.get("peak on one thread"),
            )

    def _race(
        self, rows: int, ours: list[_native.Weight], theirs: list[ggml.Weights], few: Tensor
    ) -> dict[str, float]:
        x, y = self._x[:rows], self._y[:rows]
        products, threads = self._products(rows), torch.get_num_threads()
        batches = itertools.cycle(
            [ours[first : first + products] for first in range(0, len(ours), products)]
            if rows <= FEW_ROWS
            else [ours[:1] * products]
        )

        def multiply(threads: int) -> Tensor:
            _native.multiply_by_each(next(batches), _fields(x), _fields(y), threads)
            return y

        entry = functools.partial(self._contender, x=x, few=few, products=products)
        contenders = [entry("packmul", functools.partial(multiply, threads))]
        operations = 2 * rows * math.prod(self._source.shape)
        spinners = functools.partial(_spinners, is_of_floats(ours[0].format.name), operations)
        if rows >= MANY_ROWS:
            contenders += spinners("peak", threads)
        if rows == MANY_ROWS and threads > 1:
            contenders.append(entry("one thread", functools.partial(multiply, 1)))
            contenders += spinners("peak on one thread", 1)
        if rows == 1:
            contenders += _readers(ours[0], batches, products)
        shared = not theirs or ggml_library.shares_threads_with_torch()
        for weights in theirs:
            linear = ggml.Linear(weights, x.numpy(), threads, rows <= FEW_ROWS, products, y.numpy())
            context = contextlib.nullcontext if shared else apart_from_other_threads
            contenders.append(entry(weights.path, linear, context=context))
        if self._settings.with_dense and rows not in self._slow_dense:
            contenders.append(self._dense(rows))

        timings = race(contenders, self._settings.seconds, self._settings.patience)
        times = {name: timing.seconds for name, timing in timings.items()}
        if times.get("dense", 0) > _SLOW_DENSE_SECONDS:
            self._slow_dense[rows] = times["dense"]
        return times

    def _products(self, rows: int) -> int:
        """A power of two, and so many that the way through Python does not count."""
        fitting = _VALUES_A_CALL // (math.prod(self._source.shape) * math.ceil(rows / 4))
        return min(_MOST_PRODUCTS_A_CALL, 1 << max(0, fitting.bit_length() - 1))

    def _contender(
        self, name: str, run: Callable[[], Any], x: Tensor, few: Tensor, **options: Any
    ) -> Contender:
        contender = self._source.contender(name, run, x, few)

        def take_values(y: Any) -> Tensor:
            """Contenders share their outputs, so none may pass on the result of another."""
            outputs = torch.as_tensor(y)
            values = contender.values(outputs).clone()
            outputs[self._source.checked(len(outputs))] = torch.nan
            return values

        return dataclasses.replace(contender, values=take_values, **options)

    def _dense(self, rows: int) -> Contender:
        weights, outputs = self._dense_memory
        x, y = self._x[:rows].bfloat16(), outputs[:rows]
        rotation = itertools.cycle(weights if rows <= FEW_ROWS else weights[:1])
        few = self._source.few.bfloat16()
        return self._contender("dense", lambda: torch.mm(x, next(rotation), out=y), x, few)

    @functools.cached_property
    def _dense_memory(self) -> tuple[list[Tensor], Tensor]:
        weight = self._source.few.bfloat16()[self._source.order]
        copies = on_huge_pages(weight, memory.copies_beyond_cache(weight.nbytes))
        return [it.t() for it in copies], self._outputs(torch.bfloat16)

    def _outputs(self, dtype: torch.dtype) -> Tensor:
        """Written once, so that no timed call faults a page in."""
        shape = len(self._x), self._source.shape[0]
        zeros = memory.huge_page_bytes(math.prod(shape) * dtype.itemsize)
        return torch.from_numpy(zeros).view(dtype).view(shape).fill_(torch.nan)


def _readers(
    weight: _native.Weight, batches: Iterator[list[_native.Weight]], products: int
) -> list[Contender]:
    """The physical limit: each only reads the tiles, in the same rotation, in its own order."""
    checksum = torch.tensor(int(np.bitwise_xor.reduce(weight.tiles().view(np.uint32))))
    threads = torch.get_num_threads()

    def read(pattern: int) -> int:
        return _native.read_each(next(batches), pattern, threads)

    return [
        Contender(f"read {it}", functools.partial(read, it), checksum, 0, products=products)
        for it in range(_native.read_patterns)
    ]


def _spinners(in_bfloats: bool, operations: int, name: str, threads: int) -> list[Contender]:
    """The physical limit for so many operations, unless the processor lacks the instructions."""
    spin = functools.partial(_native.spin, in_bfloats, threads)
    done = spin()
    return (
        [Contender(name, spin, torch.tensor(done), 0, products=done / operations)] if done else []
    )


def _fields(matrix: Tensor) -> tuple[int, int, int, _native.DType, int, int]:
    rows, columns = matrix.shape
    return matrix.data_ptr(), rows, columns, _native.DType.float32, columns, 1
