"""Times the cells of one shape. packmul and ggml both run several products in one call from C++."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from campaign_steps.summary import MANY_ROWS, is_of_floats
from packmul import _native
from packmul.bench import cpu, memory
from packmul.bench.grid import Cell, Grid
from packmul.bench.timing import Contender
from packmul.bench.weights import FEW_ROWS, Weight, checked_rows, gaussian

_MOST_PRODUCTS_A_CALL = 16
_VALUES_A_CALL = 1 << 27
# A path of ggml that is so much slower than another on many rows is not tried on more.
_HOPELESS = 1.5


def curves(grid: Grid, formats: Sequence[str], with_dense: bool) -> Iterator[list[Cell]]:
    """Each format's cells. All formats share the activations, the outputs and the dense peer."""
    (x,) = memory.on_huge_pages(gaussian(max(grid.rows), grid.shape[1]))
    y = _outputs(grid, torch.float32)
    dense = _dense(grid, x) if with_dense else {}
    for name in formats:
        yield list(_cells(grid, grid.packed(name), x, y, dense))


def _cells(
    grid: Grid, weight: Weight, all_x: Tensor, all_y: Tensor, dense: dict[int, Contender]
) -> Iterator[Cell]:
    threads, hopeless = grid.machine.threads, set()
    # A weight's first product measures its profile. Like ggml's repacking, that is not timed.
    first = _fields(all_x[:FEW_ROWS]), _fields(all_y[:FEW_ROWS])
    _native.multiply_by_each(cpu.native_copies(weight)[0], *first, threads)
    # A long call is timed once, so the threads' scratch memory must have grown by then.
    torch.nn.functional.linear(all_x, weight.distinct)
    for rows in sorted(grid.rows):
        x, y, products = all_x[:rows], all_y[:rows], _products(grid, rows)
        sharing = [_ours("packmul", weight, x, y, products, threads)]
        sharing += cpu.ggml_peers(weight, x, products, y, without=hopeless)
        sharing += [dense[rows]] if dense else []
        limits = cpu.readers(weight, products) if rows == 1 else []
        spinner = functools.partial(_spinner, weight, 2 * rows * math.prod(grid.shape))
        if rows >= MANY_ROWS:
            limits += spinner("peak", threads)
        if rows == MANY_ROWS and threads > 1:
            sharing.append(_ours("one_thread", weight, x, y, products, 1))
            limits += spinner("peak_on_one_thread", 1)
        cell = grid.measure(weight, x, [*map(_erasing, sharing), *limits])
        if rows > FEW_ROWS and (best := cell.seconds("ggml")):
            hopeless |= {it for it in cell.timings if cell.timings[it].seconds > _HOPELESS * best}
        yield cell


def _products(grid: Grid, rows: int) -> int:
    """A power of two, and so many that the way through Python does not count."""
    fitting = _VALUES_A_CALL // (math.prod(grid.shape) * math.ceil(rows / 4))
    return min(_MOST_PRODUCTS_A_CALL, 1 << max(0, fitting.bit_length() - 1))


def _ours(
    name: str, weight: Weight, x: Tensor, y: Tensor, products: int, threads: int
) -> Contender:
    copies, rotation = cpu.native_copies(weight)
    weights = rotation if len(x) <= FEW_ROWS else itertools.repeat(copies[0])
    fields = _fields(x), _fields(y)

    def multiply() -> Tensor:
        _native.multiply_by_each([*itertools.islice(weights, products)], *fields, threads)
        return y

    return weight.contender(name, multiply, x, products=products)


def _dense(grid: Grid, x: Tensor) -> dict[int, Contender]:
    weight, y = grid.dense(), _outputs(grid, torch.bfloat16)

    def contender(rows: int) -> Contender:
        found = weight.product(
            "dense_bf16",
            x[:rows].bfloat16(),
            functools.partial(torch.mm, out=y[:rows]),
            lambda: memory.on_huge_pages(weight.tensor)[0].t(),
        )
        found.run()  # The first call builds a kernel, and a long call is timed only once.
        return found

    return {rows: contender(rows) for rows in grid.rows}


def _erasing(contender: Contender) -> Contender:
    """Contenders share their outputs, so none may pass on the result of another."""

    def take_values(y: Any) -> Tensor:
        outputs = torch.as_tensor(y)
        values = contender.values(outputs).clone()
        outputs[checked_rows(len(outputs))] = torch.nan
        return values

    return dataclasses.replace(contender, values=take_values)


def _outputs(grid: Grid, dtype: torch.dtype) -> Tensor:
    """Written once, so that no timed call faults a page in."""
    shape = max(grid.rows), grid.shape[0]
    zeros = memory.huge_page_bytes(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(zeros).view(dtype).view(shape).fill_(torch.nan)


def _spinner(weight: Weight, operations: int, name: str, threads: int) -> list[Contender]:
    """The physical limit for so many operations, unless the processor lacks the instructions."""
    spin = functools.partial(_native.spin, is_of_floats(weight.format), threads)
    if not (done := spin()):
        return []
    return [Contender(name, spin, torch.tensor(done), 0, products=done / operations)]


def _fields(matrix: Tensor) -> tuple[int, int, int, _native.DType, int, int]:
    rows, columns = matrix.shape
    return matrix.data_ptr(), rows, columns, _native.DType.float32, columns, 1
