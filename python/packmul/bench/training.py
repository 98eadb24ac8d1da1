"""Measures a layer's forward and backward pass in each recipe, beside plain bf16 and torchao."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packmul._base.text import table_line
from packmul.bench.contenders import exact_tolerance, gaussian, random_weight
from packmul.bench.report import figure
from packmul.bench.timing import Contender, Timing, check, race
from packmul.training import Operand, prepare_training, quantize_operand

_WIDTHS = {
    "format": 10, "rows": 5, "ms": 7, "error": 8, "bf16 ms": 8, "of bf16": 8, "torchao ms": 11,
    "x torchao": 10, "quantize ms": 12, "to_mx ms": 9, "x to_mx": 8,
}  # fmt: skip
_TORCHAO_ELEMENTS = {
    "mxfp8": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": "float4_e2m1fn_x2",
}
_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Settings:
    training: Sequence[str]
    rows: Sequence[int]
    shape: tuple[int, int]
    seconds: float
    compiled: bool
    """Whether torchao runs under torch.compile."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """Passes are in bfloat16 and include all quantizing. Quantizers make one copy of the weight."""

    format: str
    rows: int
    packmul: Timing
    float32_error: float
    """The largest of the three results', from the float64 product of the same operands."""
    dense_bf16: Timing
    torchao: Timing | None
    quantize: Timing
    to_mx: Timing | None


def has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def measure(settings: Settings) -> Iterator[Cell]:
    weight = random_weight(settings.shape).bfloat16()
    for fmt in settings.training:
        for rows in settings.rows:
            yield _measure_cell(settings, weight, fmt, rows)


def heading(settings: Settings) -> str:
    outputs, inputs = settings.shape
    peer = "compiled" if settings.compiled else "eager"
    note = f"torchao is {peer}" if has_torchao() else "To add torchao: pip install torchao"
    return (
        f"Weight: {outputs} x {inputs} in bfloat16. Median time of forward and backward, and of "
        f"quantizing the weight. {note}.\n\n{table_line([*_WIDTHS], _WIDTHS.values())}"
    )


def table_row(cell: Cell) -> str:
    def beside(ours: Timing, peer: Timing | None) -> list[str]:
        if peer is None:
            return ["", ""]
        return [figure(peer.seconds * 1e3), f"{peer.seconds / ours.seconds:.1f}"]

    ours, dense = cell.packmul.seconds, cell.dense_bf16.seconds
    entries = [cell.format, str(cell.rows), figure(ours * 1e3), f"{cell.float32_error:.0e}"]
    entries += [figure(dense * 1e3), f"{ours / dense:.2f}", *beside(cell.packmul, cell.torchao)]
    entries += [figure(cell.quantize.seconds * 1e3), *beside(cell.quantize, cell.to_mx)]
    return table_line(entries, _WIDTHS.values())


def _measure_cell(settings: Settings, weight: Tensor, fmt: str, rows: int) -> Cell:
    outputs, inputs = settings.shape
    x, gradient = gaussian(rows, inputs).bfloat16(), gaussian(rows, outputs, seed=2).bfloat16()
    matrices = x, weight, gradient
    copies = [quantize_operand(matrix, fmt, along_columns=True) for matrix in matrices]
    decoded = [[_values(copy).double() for copy in both] for both in copies]
    exact = _products(*decoded)
    plain = _products(*([matrix.double()] * 2 for matrix in matrices))

    in_float32 = _pass("packmul in float32", _prepared(weight.float(), fmt), x, gradient, exact)
    results = zip(in_float32.run(), exact, strict=True)
    tolerance = exact_tolerance(torch.float32)
    error = max(
        check(Contender(in_float32.name, in_float32.run, wanted, tolerance), result)
        for result, wanted in results
    )

    def quantize() -> Any:
        return quantize_operand(weight, fmt)[0]

    passes = [
        _pass("packmul", _prepared(weight, fmt), x, gradient, exact),
        _pass("bf16", _layer(weight), x, gradient, plain),
    ]
    quantizers = [Contender("quantize", quantize, decoded[1][0], 0, values=_values)]
    fits = all(size % _BLOCK == 0 for size in (rows, outputs, inputs))
    if fmt in _TORCHAO_ELEMENTS and fits and has_torchao():
        layer, to_mx = _torchao(weight, fmt, copies[1][0], settings.compiled)
        passes.append(_pass("torchao", layer, x, gradient, exact))
        quantizers.append(to_mx)
    timings = race(passes, settings.seconds) | race(quantizers, settings.seconds)
    return Cell(
        format=fmt,
        rows=rows,
        packmul=timings["packmul"],
        float32_error=error,
        dense_bf16=timings["bf16"],
        torchao=timings.get("torchao"),
        quantize=timings["quantize"],
        to_mx=timings.get("to_mx"),
    )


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
