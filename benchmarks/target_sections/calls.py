"""Single calls on Gaussian data: against the peers, in `exact`, and on a small weight."""

from collections.abc import Iterator

import torch

import packmul
from packmul.bench import grid
from packmul.bench.contenders import DensePeer, QuantizedWeight, gaussian, random_weight
from packmul.bench.report import figure
from packmul.bench.timing import race
from target_sections.section import Options, Table, Target, milliseconds

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_OVER_GGML = {
    1: Target("x ggml", "above", 1.0),
    8: Target("x ggml", "at least", 1.8),
    32: Target("x ggml", "at least", 1.8),
    512: Target("x ggml", "at least", 2.2),
}
_READ_SHARE = Target("Share of read bandwidth from 4 bits up", "at least", 0.85, ".0%")
_OVER_BF16 = Target("x dense bf16", "at least", 1.6)
# Codebooks, ternary and FP4 weights have targets of their own, at 1 and 512 rows only.
_CODEBOOKS = ("iq1", "iq2", "iq3")
_OTHER_TARGETS = (*_CODEBOOKS, "tq", "q1_0", "q2_0", "mxfp4", "nvfp4")
_CODEBOOK_OVER_GGML = Target("x ggml", "at least", 1.5)
_OTHER_OVER_BF16 = Target("x dense bf16", "at least", 1.5)
_EXACT_OVER_FAST = Target("Time of exact / fast", "at most", 2.5)
_EXACT_OVER_DENSE = Target("x dense", "at least", 1.0)
_SMALL_OVER_DENSE = Target("Time of packmul / dense", "at most", 4.0)
_SMALL_SHAPE = (64, 256)


def against_peers(options: Options) -> Iterator[Table]:
    settings = grid.Settings(
        options.formats, list(_OVER_GGML), options.shape, "fast", options.seconds
    )
    tables = {rows: _grid_table(options, rows) for rows in _OVER_GGML}
    for cell in grid.measure(settings, with_ggml=not options.machine.ggml_missing):
        path = cell.best_ggml_path
        tables[cell.rows].add(
            cell.format,
            milliseconds(cell.packmul),
            *([milliseconds(cell.ggml[path]), path] if path else ["", ""]),
            _against_ggml(cell),
            milliseconds(cell.dense_bf16),
            _against_dense(cell),
            *_against_limits(cell),
        )
    yield from tables.values()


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


def _grid_table(options: Options, rows: int) -> Table:
    return Table(
        "1 row" if rows == 1 else f"{rows} rows",
        f"`F.linear` on {options.weight} in `fast`, float32 in and out. "
        "ggml's time is that of its fastest buffer type.",
        [
            "Format",
            "packmul, ms",
            "ggml, ms",
            "ggml's buffer",
            _OVER_GGML[rows].heading,
            "Dense bf16, ms",
            _OVER_BF16.heading if rows == 512 else _OVER_BF16.name,
            *(["GB/s", _READ_SHARE.heading] if rows == 1 else ["Gop/s"]),
        ],
    )


def _against_ggml(cell: grid.Cell) -> str:
    speedup = cell.speedup_over_ggml
    if cell.rows == 1 and cell.format.startswith(_CODEBOOKS):
        return f"{_CODEBOOK_OVER_GGML.judge(speedup)} (of {_CODEBOOK_OVER_GGML.bound})"
    if cell.rows > 1 and speedup is not None and cell.format.startswith(_OTHER_TARGETS):
        return f"({speedup:.2f})"
    return _OVER_GGML[cell.rows].judge(speedup)


def _against_dense(cell: grid.Cell) -> str:
    speedup = cell.speedup_over_dense
    if cell.rows == 512 and cell.format.startswith(_OTHER_TARGETS):
        return f"{_OTHER_OVER_BF16.judge(speedup)} (of {_OTHER_OVER_BF16.bound})"
    return _OVER_BF16.judge(speedup) if cell.rows == 512 else f"{speedup:.2f}"


def _against_limits(cell: grid.Cell) -> list[str]:
    if cell.rows > 1:
        return [figure(cell.gop_s)]
    share = cell.share_of_read_bandwidth
    bits = packmul.format_info(cell.format).bits
    has_target = bits >= 4 and not cell.format.startswith(_OTHER_TARGETS)
    return [figure(cell.gb_s), _READ_SHARE.judge(share) if has_target else f"({share:.0%})"]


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
