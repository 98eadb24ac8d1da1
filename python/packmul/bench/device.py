"""`packmul bench --device`: each format on any PyTorch device, beside PyTorch's other ways."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, bfloat16

import packmul
from packmul.bench import diffusers_peer
from packmul.bench.grid import Cell, Grid
from packmul.bench.peers import CudaPeers
from packmul.bench.table import CASE, Table, speed_over, time_of
from packmul.bench.timing import Contender
from packmul.bench.weights import Weight, gaussian
from packmul.devices import plain
from packmul.devices.device_kernels import DeviceKernels
from packmul.devices.weight import DeviceWeight

_microseconds = functools.partial(time_of, unit=1e-6)


def table(grid: Grid, formats: Sequence[str], with_operators: bool = True) -> Table[Cell]:
    is_cuda = grid.machine.device.startswith("cuda")
    columns = CASE | {
        "us": _microseconds("packmul"),
        "of memory": lambda it: f"{it.gb_s / grid.machine.gb_s:.0%}" if it.rows == 1 else "",
        "bf16 us": _microseconds("dense_bf16"),
        "x bf16": speed_over("dense_bf16"),
    }
    lines = [
        "Weight: {} x {} with a bias, bfloat16 input, ".format(*grid.shape)
        + f"{grid.precision} precision, median time of a call{' in a CUDA graph' * is_cuda}"
    ]
    if with_operators:
        columns |= {f"{it} us": _microseconds(it) for it in ("plain", "diffusers")}
        columns["x operators"] = speed_over("plain", "diffusers")
        lines.append(
            "Operators: the faster of packmul's plain PyTorch path and diffusers' decoders"
        )
        lines += diffusers_peer.why_missing()
    if is_cuda:
        columns |= {f"{it} us": _microseconds(f"pytorch {it}") for it in ("int4", "int8", "fp8")}
        columns["eager us"] = _microseconds("eager packmul")
        columns["eager bf16"] = _microseconds("eager dense_bf16")
        lines.append("int4, int8, fp8: PyTorch's bare products, with no bias and no input to round")
    return Table("\n".join(lines), columns, _cells(grid, formats, with_operators))


def _cells(grid: Grid, formats: Sequence[str], with_operators: bool) -> Iterator[Cell]:
    # Small beside the products, which it would otherwise hide from the check.
    bias = (gaussian(1, grid.shape[0])[0] / 8).bfloat16().to(grid.machine.device)
    dense, peers, inputs = grid.dense(bias=bias), CudaPeers(grid), grid.inputs(bfloat16)
    for name in formats:
        weight = grid.packed(name, bias)
        for x in inputs:
            both = [weight.packed_product(x, grid.precision), dense.product("dense_bf16", x)]
            contenders = [*both, *peers.contenders(x)]
            if with_operators:
                contenders += [plain_product(weight, x), *diffusers_peer.contenders(weight, x)]
            yield grid.measure(weight, x, contenders, eager=both if x.is_cuda else ())


def plain_product(weight: Weight, x: Tensor, name: str = "plain") -> Contender:
    """packmul's own PyTorch operators, whichever path the device takes."""
    kernels, format = DeviceKernels(plain.engine, x.device), packmul.format_info(weight.format)

    def prepack() -> Any:
        tiles = weight.tensor.to(x.device).clone()._tiles
        return DeviceWeight.whole(tiles, format, len(weight.tensor), x.shape[1], 1)

    return weight.product(name, x, lambda x, it, bias=None: kernels.linear(x, it, bias), prepack)
