"""A benchmark's results as text and as JSON."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import packmul
from packmul._base.text import table_line
from packmul.bench.contenders import FEW_ROWS
from packmul.bench.grid import Cell, Settings
from packmul.bench.int4_peers import has_onnxruntime
from packmul.bench.machine import Machine

JSON_VERSION = 1

_WIDTHS = {
    "format": 13, "rows": 5, "ms": 8, "GB/s": 6, "of read": 8, "Gop/s": 6, "bf16 ms": 8,
    "x bf16": 7, "peer ms": 8, "x peer": 7, "peer": 16,
}  # fmt: skip
_GGML_FEATURE_OF_BACKEND = {
    "avx2": "AVX2",
    "avxvnni": "AVX_VNNI",
    "avx512": "AVX512",
    "amx": "AMX_INT8",
}


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f}"


def why_not_faster(reason: str) -> list[str]:
    return [f"No faster back end: {reason}"] if reason else []


def describe(machine: Machine) -> list[str]:
    """The machine, its limits and its libraries, a line each."""
    limits = machine.limits
    peaks = {"int8": limits.int8_gop_s, "bf16": limits.bf16_gop_s, "float32": limits.f32_gop_s}
    rates = ", ".join(f"{name} {rate:.0f} Gop/s" for name, rate in peaks.items() if rate)
    threads = f"{machine.threads} thread{'s' * (machine.threads != 1)}"
    return [
        f"Processor: {machine.processor}, {machine.backend} back end, {threads}",
        *why_not_faster(packmul.backend().reason),
        f"Limits: read {limits.read_gb_s:.1f} GB/s, {rates}",
        "Versions: " + ", ".join(f"{name} {it}" for name, it in machine.versions.items()),
        _describe_ggml(machine),
    ]


def heading(machine: Machine, settings: Settings) -> str:
    """What goes above the rows of the text table."""
    outputs, inputs = settings.shape
    case = f"Weight: {outputs} x {inputs}, {settings.precision} precision, median time of a call"
    lines = describe(machine)
    if any(name.startswith("int4") for name in settings.formats) and not has_onnxruntime():
        lines.append("onnxruntime: not measured. To add it: pip install onnx onnxruntime")
    return "\n".join([*lines, case, "", table_line([*_WIDTHS], _WIDTHS.values())])


def table_row(machine: Machine, cell: Cell) -> str:
    few = cell.rows <= FEW_ROWS
    entries = [
        cell.format,
        str(cell.rows),
        figure(cell.packmul.seconds * 1e3),
        figure(cell.gb_s) if few else "",
        f"{cell.share_of_read_bandwidth:.0%}" if cell.read else "",
        figure(cell.gop_s),
        figure(cell.dense_bf16.seconds * 1e3),
        f"{cell.speedup_over_dense:.2f}",
    ]
    peers = {f"ggml {path}": timing for path, timing in cell.ggml.items()} | cell.int4_peers
    if peers:
        seconds, name = min((timing.seconds, name) for name, timing in peers.items())
        entries += [figure(seconds * 1e3), f"{seconds / cell.packmul.seconds:.2f}", name]
    in_cache = few and cell.copies * cell.public_bytes < 2 * machine.last_level_cache_bytes
    return (
        table_line(entries, _WIDTHS.values()) + "  (small enough to stay in the cache)" * in_cache
    )


def to_json(machine: Any, settings: Any, cells: Sequence[Any]) -> str:
    """The settings and cells are the grid's, or those of sparse weights, training or a device."""
    document = {
        "version": JSON_VERSION,
        "machine": dataclasses.asdict(machine),
        "settings": dataclasses.asdict(settings),
        "results": [
            _result(it) if isinstance(it, Cell) else dataclasses.asdict(it) for it in cells
        ],
    }
    return json.dumps(document, indent=2) + "\n"


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, so that no reader sees a part of it."""
    if path.exists() and not path.is_file():
        path.write_text(text)  # A pipe or a device must not be replaced.
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _result(cell: Cell) -> dict[str, Any]:
    return dataclasses.asdict(cell) | {
        "gb_s": cell.gb_s,
        "share_of_read_bandwidth": cell.share_of_read_bandwidth,
        "gop_s": cell.gop_s,
        "speedup_over_dense_bf16": cell.speedup_over_dense,
        "best_ggml_path": cell.best_ggml_path,
        "speedup_over_ggml": cell.speedup_over_ggml,
    }


def _describe_ggml(machine: Machine) -> str:
    advice = "pip install --no-binary llama-cpp-python llama-cpp-python"
    if machine.ggml_missing:
        return f"ggml: not measured, as {machine.ggml_missing}. To add it: {advice}"
    built = "ggml: built with " + ", ".join(machine.ggml_features)
    needed = _GGML_FEATURE_OF_BACKEND.get(machine.backend)
    if needed and needed not in machine.ggml_features:
        return f"{built}. Without {needed} it is no fair peer; build it for this processor"
    return built
