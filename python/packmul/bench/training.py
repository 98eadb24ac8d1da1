"""`packmul bench --training`: a layer's forward and backward pass, beside bf16 and torchao."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packmul.bench.grid import Cell, Grid
from packmul.bench.table import CASE, Table, speed_over, time_of
from packmul.bench.timing import Contender, check
from packmul.bench.weights import Weight, exact_tolerance, gaussian, random_weight
from packmul.training import Operand, prepare_training, quantize_operand

_COLUMNS = CASE | {
    "ms": time_of("packmul"),
    "error": lambda cell: f"{cell.details['float32_error']:.0e}",
    "bf16 ms": time_of("dense_bf16"),
    "x bf16": speed_over("dense_bf16"),
    "torchao ms": time_of("torchao"),
    "x torchao": speed_over("torchao", style=".1f"),
    "quantize ms": time_of("quantize"),
    "to_mx ms": time_of("to_mx"),
    "x to_mx": speed_over("to_mx", ours="quantize", style=".1f"),
}
_TORCHAO_ELEMENTS = {
    "mxfp8": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": "float4_e2m1fn_x2",
}
_BLOCK = 32


def table(grid: Grid, formats: Sequence[str], compiled: bool) -> Table[Cell]:
    """With `compiled`, torchao runs under torch.compile."""
    peer = "compiled" if compiled else "eager"
    note = f"torchao is {peer}" if _has_torchao() else "To add torchao: pip install torchao"
    caption = (
        f"Weight: {grid.shape[0]} x {grid.shape[1]} in bfloat16. Median time of forward and "
        f"backward with all quantizing, and of quantizing one copy of the weight. {note}."
    )
    weight, inputs = random_weight(grid.shape).bfloat16(), grid.inputs(torch.bfloat16)
    cells = (_cell(grid, weight, x, fmt, compiled) for fmt in formats for x in inputs)
    return Table(caption, _COLUMNS, cells)


def _has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def _cell(grid: Grid, weight: Tensor, x: Tensor, fmt: str, compiled: bool) -> Cell:
    gradient = gaussian(len(x), len(weight), seed=2).bfloat16()
    matrices = x, weight, gradient
    copies = [quantize_operand(matrix, fmt, along_columns=True) for matrix in matrices]
    decoded = [[_values(copy).double() for copy in both] for both in copies]
    exact = _products(*decoded)
    plain = _products(*([matrix.double()] * 2 for matrix in matrices))

    # The largest error of the three results, from the float64 product of the same operands.
    in_float32 = _pass("packmul in float32", _prepared(weight.float(), fmt), x, gradient, exact)
    results = zip(in_float32.run(), exact, strict=True)
    tolerance = exact_tolerance(torch.float32)
    error = max(
        check(Contender(in_float32.name, in_float32.run, wanted, tolerance), result)
        for result, wanted in results
    )

    def quantize() -> Any:
        return quantize_operand(weight, fmt)[0]

    contenders = [
        _pass("packmul", _prepared(weight, fmt), x, gradient, exact),
        _pass("dense_bf16", _layer(weight), x, gradient, plain),
        Contender("quantize", quantize, decoded[1][0], 0, values=_values),
    ]
    fits = all(size % _BLOCK == 0 for size in (len(x), *weight.shape))
    if fmt in _TORCHAO_ELEMENTS and fits and _has_torchao():
        layer, to_mx = _torchao(weight, fmt, copies[1][0], compiled)
        contenders += [to_mx, _pass("torchao", layer, x, gradient, exact)]
    uncopied = Weight(grid.machine, fmt, weight, rotates=False)
    return grid.measure(uncopied, x, contenders, float32_error=error)


def _values(copy: Operand | None) -> Tensor:
    assert copy is not None
    return copy.dequantize()


def _products(x: list[Tensor], weight: list[Tensor], gradient: list[Tensor]) -> list[Tensor]:
    """Each argument has its copy along rows, then its copy along columns."""
    return [x[0] @ weight[0].T, gradient[0] @ weight[1], gradient[1].T @ x[1]]


def _layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def _prepared(weight: Tensor, fmt: str) -> nn.Linear:
    layer = _layer(weight)
    prepare_training(layer, fmt)
    return layer


def _pass(
    name: str, layer: nn.Linear, x: Tensor, gradient: Tensor, expected: list[Tensor]
) -> Contender:
    dtype = layer.weight.dtype
    x, gradient = x.to(dtype, copy=True).requires_grad_(), gradient.to(dtype)
    norms = [part.norm() for part in expected]

    def run() -> list[Tensor]:
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, (x, layer.weight), gradient)]

    def joined(results: list[Tensor]) -> Tensor:
        return torch.cat([it.double().flatten() / n for it, n in zip(results, norms, strict=True)])

    return Contender(name, run, joined(expected), exact_tolerance(dtype), values=joined)


def _torchao(
    weight: Tensor, fmt: str, ours: Operand | None, compiled: bool
) -> tuple[nn.Linear, Contender]:
    """Its emulated layer, and its quantizer, which must give our codes."""
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.quantization.quantize_.common import KernelPreference

    assert ours is not None
    element = getattr(torch, _TORCHAO_ELEMENTS[fmt], _TORCHAO_ELEMENTS[fmt])
    options = (
        *[element] * 3,
        _BLOCK,
        KernelPreference.EMULATED,
        config.MXFP8Dim0CastKernelChoice.TORCH,
        config.MXFP8Dim1CastKernelChoice.TORCH,
        config.ScaleCalculationMode.FLOOR,
        False,
    )
    layer = _layer(weight)

    def at_its_best(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.compile(function, dynamic=False) if compiled else function

    if compiled:
        torch.compiler.reset()
    vars(layer)["forward"] = at_its_best(lambda x: mx_mm.apply(x, layer.weight, *options))
    quantize = at_its_best(lambda: to_mx(weight, element, _BLOCK))
    peer = Contender("to_mx", quantize, ours.codes, 0, values=lambda it: it[1].view(torch.uint8))
    return layer, peer
