"""What fine-tuning needs: gradients through a frozen weight, and adapters beside it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

import packmul
from packmul.bench.contenders import gaussian, on_huge_pages, pack_like, random_weight
from packmul.bench.timing import Contender, Timing, race
from target_sections.section import Options, Table, Target, milliseconds

_ROWS = 512
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_TOLERANCE = 0.02
_SLOW_CALL_SECONDS = 1.0
_BACKWARD_OVER_BF16 = Target("Time of packmul / dense bf16", "at most", 1.2)
_ADAPTERS, _RANK, _ADAPTED_SIZE = 4, 16, 3072
_ADDED_TIME = Target("Added time", "at most", 0.15, ".1%")


def backward(options: Options) -> Iterator[Table]:
    table = Table(
        f"Input gradients, {_ROWS} rows",
        f"The backward pass of `F.linear` on {options.weight} in `fast`.",
        [
            "Format",
            "Gradients",
            "packmul, ms",
            "Dense float32, ms",
            "Dense bf16, ms",
            _BACKWARD_OVER_BF16.heading,
        ],
    )
    values = random_weight(options.shape)
    peers = [
        _backward(f"dense {name}", on_huge_pages(values.to(dtype))[0], values, dtype)
        for name, dtype in _DTYPES.items()
    ]
    timings: dict[str, Timing] = {}
    for fmt in options.formats:
        weight = pack_like(values, fmt)
        ours = [_backward(name, weight, weight.dequantize(), it) for name, it in _DTYPES.items()]
        timings |= race([*ours, *peers], options.seconds)
        # Without instructions for it, a dtype can take a minute a call. Once is enough then.
        peers = [peer for peer in peers if timings[peer.name].seconds < _SLOW_CALL_SECONDS]
        dense_bf16 = timings["dense bfloat16"]
        for name in _DTYPES:
            table.add(
                fmt,
                name,
                *map(milliseconds, (timings[name], timings["dense float32"], dense_bf16)),
                _BACKWARD_OVER_BF16.judge(timings[name].seconds / dense_bf16.seconds),
            )
    yield table


def adapters(options: Options) -> Iterator[Table]:
    outputs, inputs = (min(size, _ADAPTED_SIZE) for size in options.shape)
    table = Table(
        f"{_ADAPTERS} adapters of rank {_RANK}",
        f"`F.linear` on a {outputs} x {inputs} weight in `fast`. Only {_ROWS} rows have a target.",
        ["Format", "Activations", "Rows", "Without, ms", "With, ms", _ADDED_TIME.heading],
    )
    for fmt in options.formats:
        base = pack_like(random_weight((outputs, inputs)), fmt)
        weights = {"without": base, "with": _with_adapters(base)}
        for name, dtype in _DTYPES.items():
            for rows in (1, _ROWS):
                x = gaussian(rows, inputs).to(dtype)
                contenders = [_forward(label, weight, x) for label, weight in weights.items()]
                plain, adapted = race(contenders, options.seconds).values()
                added = adapted.seconds / plain.seconds - 1
                verdict = _ADDED_TIME.judge(added) if rows == _ROWS else f"({added:.1%})"
                table.add(fmt, name, str(rows), milliseconds(plain), milliseconds(adapted), verdict)
    yield table


def _backward(
    name: str, weight: torch.Tensor, values: torch.Tensor, dtype: torch.dtype
) -> Contender:
    outputs, inputs = weight.shape
    x = gaussian(_ROWS, inputs).to(dtype).requires_grad_()
    gradient = gaussian(_ROWS, outputs, seed=2).to(dtype)
    y = functional.linear(x, weight)
    return Contender(
        name,
        lambda: torch.autograd.grad(y, x, gradient, retain_graph=True)[0],
        gradient.double() @ values.double(),
        _TOLERANCE,
    )


def _forward(name: str, weight: packmul.PackedTensor, x: torch.Tensor) -> Contender:
    reference = x.double() @ weight.dequantize().double().T
    return Contender(name, partial(functional.linear, x, weight), reference, _TOLERANCE)


def _with_adapters(base: packmul.PackedTensor) -> packmul.PackedTensor:
    """Together they are as large as the weight, so that the check of the result sees them."""
    weight = base.scaled(1)
    for index in range(_ADAPTERS):
        down = gaussian(_RANK, base.shape[1], seed=10 + index) * 0.05
        up = gaussian(base.shape[0], _RANK, seed=20 + index) * 0.05
        weight.add_adapter(f"adapter {index}", down, up)
    return weight
