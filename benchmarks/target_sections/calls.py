"""Single calls on Gaussian data: in `exact`, and on a small weight."""

from collections.abc import Iterator

import torch

from packmul.bench.contenders import DensePeer, QuantizedWeight, gaussian, random_weight
from packmul.bench.report import figure
from packmul.bench.timing import race
from target_sections.section import Options, Table, Target, milliseconds

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_EXACT_OVER_FAST = Target("Time of exact / fast", "at most", 2.5)
_EXACT_OVER_DENSE = Target("x dense", "at least", 1.0)
_SMALL_OVER_DENSE = Target("Time of packmul / dense", "at most", 4.0)
_SMALL_SHAPE = (64, 256)


def exact(options: Options) -> Iterator[Table]:
    one_row = Table(
        "`exact`, 1 row",
        f"Both modes on {options.weight} that comes from memory.",
        ["Format", "Activations", "exact, ms", "fast, ms", _EXACT_OVER_FAST.heading],
    )
    many_rows = Table(
        "`exact`, 512 rows",
        f"Against PyTorch's dense linear on {options.weight} in the activations' dtype.",
        ["Format", "Activations", "exact, ms", "Dense, ms", _EXACT_OVER_DENSE.heading],
    )
    values = random_weight(options.shape)
    peers = {name: DensePeer(values, dtype, rotate=False) for name, dtype in _DTYPES.items()}
    for fmt in options.formats:
        weight = QuantizedWeight(values, fmt, rotate=True)
        for name, dtype in _DTYPES.items():
            one_row.add(fmt, name, *_exact_against_fast(options, weight, dtype))
            many_rows.add(fmt, name, *_exact_against_dense(options, weight, dtype, peers[name]))
    yield one_row
    yield many_rows


def small_weight(options: Options) -> Iterator[Table]:
    table = Table(
        f"A {_SMALL_SHAPE[0]} x {_SMALL_SHAPE[1]} weight, 1 row",
        "Both weights stay in the cache, so this is mostly the fixed cost of a call.",
        ["Format", "Activations", "packmul, µs", "Dense, µs", _SMALL_OVER_DENSE.heading],
    )
    values = random_weight(_SMALL_SHAPE)
    for fmt in options.formats:
        weight = QuantizedWeight(values, fmt, rotate=False)
        for name in ("float32", "bfloat16"):
            x = gaussian(1, _SMALL_SHAPE[1]).to(_DTYPES[name])
            ours = weight.packmul_contender(x, weight.reference(x), "fast")
            peer = DensePeer(values, x.dtype, rotate=False)
            dense, timings = peer.race_against([ours], 1, options.seconds)
            packed = timings[ours.name]
            table.add(
                fmt,
                name,
                figure(packed.seconds * 1e6),
                figure(dense.seconds * 1e6),
                _SMALL_OVER_DENSE.judge(packed.seconds / dense.seconds),
            )
    yield table


def _exact_against_fast(options: Options, weight: QuantizedWeight, dtype: torch.dtype) -> list[str]:
    x = gaussian(1, options.shape[1]).to(dtype)
    reference = weight.reference(x)
    modes = [
        weight.packmul_contender(x, reference, "exact"),
        weight.packmul_contender(x, reference, "fast"),
    ]
    precise, fast = race(modes, options.seconds).values()
    ratio = precise.seconds / fast.seconds
    return [milliseconds(precise), milliseconds(fast), _EXACT_OVER_FAST.judge(ratio)]


def _exact_against_dense(
    options: Options, weight: QuantizedWeight, dtype: torch.dtype, peer: DensePeer
) -> list[str]:
    x = gaussian(512, options.shape[1]).to(dtype)
    ours = weight.packmul_contender(x, weight.reference(x), "exact")
    dense, timings = peer.race_against([ours], len(x), options.seconds)
    precise = timings[ours.name]
    speedup = dense.seconds / precise.seconds
    return [milliseconds(precise), milliseconds(dense), _EXACT_OVER_DENSE.judge(speedup)]
