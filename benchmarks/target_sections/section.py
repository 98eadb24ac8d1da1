"""Every section gives cases: one of our times beside another, and the most that it should be."""

import dataclasses

import torch

from packmul.bench.grid import Cell
from packmul.bench.table import CASE, Column, speed_over, time_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

COLUMNS: dict[str, Column] = {
    "case".ljust(40): lambda cell: cell.details["case"],
    **CASE,
    "ms": time_of("packmul"),
    "error": lambda cell: f"{cell.timings['packmul'].error:.0e}",
    "beside".rjust(16): lambda cell: cell.details["beside"],
    "its ms": time_of("other"),
    "time over it": speed_over("packmul", ours="other"),
}


def case(
    cell: Cell, name: str, other: str, most: float | None, beside: str = "", ours: str = "packmul"
) -> Cell:
    """The contenders `ours` and `other` of a cell. `most` is the target for their times' ratio."""
    timings = {"packmul": cell.timings[ours], "other": cell.timings[cell.fastest(other)]}
    details = {"case": name, "beside": beside or other.replace("_", " "), "most": most}
    return dataclasses.replace(cell, timings=timings, details=cell.details | details)


def miss(cell: Cell) -> str | None:
    ratio, most = cell.speed_over("packmul", ours="other"), cell.details["most"]
    if most is None or ratio <= most:
        return None
    return f"MISSED {cell.details['case']}, {cell}: {ratio:.2f} times as long, not at most {most}"
