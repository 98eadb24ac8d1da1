"""The results on a device as text."""

from packmul._base.text import table_line
from packmul.bench import report
from packmul.bench.device.grid import Cell
from packmul.bench.device.hardware import Hardware
from packmul.bench.grid import Settings
from packmul.bench.report import figure
from packmul.bench.timing import Timing

_WIDTHS = {
    "format": 13, "rows": 5, "us": 8, "of memory": 9, "bf16 us": 8, "x bf16": 7, "plain us": 9,
    "diffusers us": 12, "x operators": 11,
}  # fmt: skip
_CUDA_WIDTHS = {"int4 us": 8, "int8 us": 8, "fp8 us": 8, "eager us": 9, "eager bf16": 10}


def describe(hardware: Hardware) -> list[str]:
    return [
        f"Device: {hardware.device} ({hardware.name}), {hardware.backend} back end",
        *report.why_not_faster(hardware.backend_reason),
        f"Memory: copy {hardware.copy_gb_s:.1f} GB/s, read {hardware.read_gb_s:.1f} GB/s",
        "Versions: " + ", ".join(f"{name} {it}" for name, it in hardware.versions.items()),
    ]


def heading(hardware: Hardware, settings: Settings) -> str:
    outputs, inputs = settings.shape
    is_cuda = hardware.device.startswith("cuda")
    lines = describe(hardware)
    if hardware.diffusers_missing:
        advice = "To add it: pip install diffusers gguf"
        lines.append(f"diffusers: not measured ({hardware.diffusers_missing}). {advice}")
    lines += [
        f"Weight: {outputs} x {inputs} with a bias, bfloat16 input, {settings.precision} "
        f"precision, median time of a call{' in a CUDA graph' if is_cuda else ''}",
        "Operators: the faster of packmul's plain PyTorch path and diffusers' decoders",
    ]
    if is_cuda:
        lines.append("int4, int8, fp8: PyTorch's bare products, with no bias and no input to round")
    return "\n".join([*lines, "", column_names(is_cuda)])


def column_names(is_cuda: bool) -> str:
    widths = _WIDTHS | _CUDA_WIDTHS if is_cuda else _WIDTHS
    return table_line([*widths], widths.values())


def table_row(cell: Cell) -> str:
    entries = [
        cell.format,
        str(cell.rows),
        _microseconds(cell.packmul),
        "" if cell.share_of_bandwidth is None else f"{cell.share_of_bandwidth:.0%}",
        _microseconds(cell.dense_bf16),
        f"{cell.speedup_over_dense_bf16:.2f}",
        _microseconds(cell.plain),
        _microseconds(cell.diffusers),
        "" if cell.speedup_over_operators is None else f"{cell.speedup_over_operators:.2f}",
        *(_microseconds(cell.low_bit_peers.get(name)) for name in ("int4", "int8", "fp8")),
        *map(_microseconds, cell.eager.values()),
    ]
    return table_line(entries, (_WIDTHS | _CUDA_WIDTHS).values())


def _microseconds(timing: Timing | None) -> str:
    return "" if timing is None else figure(timing.seconds * 1e6)
