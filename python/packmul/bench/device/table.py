"""The results on a device as text."""

from packmul.bench import report
from packmul.bench.device import grid
from packmul.bench.device.grid import Cell
from packmul.bench.device.hardware import Hardware
from packmul.bench.grid import Settings
from packmul.bench.report import figure

_WIDTHS = {
    "format": 13, "rows": 5, "us": 8, "of memory": 9, "bf16 us": 8, "x bf16": 7, "plain us": 9,
    "diffusers us": 12, "x operators": 11,
}  # fmt: skip


def heading(hardware: Hardware, settings: Settings) -> str:
    outputs, inputs = settings.shape
    method = " in a CUDA graph" if hardware.device.startswith("cuda") else ""
    lines = [
        f"Device: {hardware.device} ({hardware.name}), {hardware.backend} back end",
        *report.why_not_faster(hardware.backend_reason),
        f"Memory: copy {hardware.copy_gb_s:.1f} GB/s, read {hardware.read_gb_s:.1f} GB/s",
        "Versions: " + ", ".join(f"{name} {it}" for name, it in hardware.versions.items()),
    ]
    if hardware.diffusers_missing:
        advice = "To add it: pip install diffusers gguf"
        lines.append(f"diffusers: not measured ({hardware.diffusers_missing}). {advice}")
    elif hardware.backend == "torch":
        lines.append("Target: as fast as diffusers")
    if grid.has_kernel_targets(hardware, settings):
        lines.append(
            f"Targets: one row at {grid.LEAST_SHARE_OF_BANDWIDTH:.0%} of the memory's bandwidth, "
            f"{grid.LEAST_SPEEDUP} x operators up to {grid.FEW_ROWS} rows, at most "
            f"{grid.MOST_TIME_OF_DENSE} times the time of bf16 from {grid.MANY_ROWS} rows"
        )
    lines += [
        f"Weight: {outputs} x {inputs}, bfloat16 input, {settings.precision} precision, "
        f"median time of a call{method}",
        "Operators: the faster of packmul's plain PyTorch path and diffusers' decoders",
    ]
    return "\n".join([*lines, "", report.aligned(list(_WIDTHS), _WIDTHS)])


def table_row(cell: Cell) -> str:
    entries = [
        cell.format,
        str(cell.rows),
        figure(cell.packmul.seconds * 1e6),
        "" if cell.share_of_bandwidth is None else f"{cell.share_of_bandwidth:.0%}",
        figure(cell.dense_bf16.seconds * 1e6),
        f"{cell.speedup_over_dense_bf16:.2f}",
        figure(cell.plain.seconds * 1e6),
        figure(cell.diffusers.seconds * 1e6) if cell.diffusers else "",
        f"{cell.speedup_over_operators:.2f}",
    ]
    missed = f"  missed: {', '.join(cell.missed)}" if cell.missed else ""
    return report.aligned(entries, _WIDTHS) + missed
