"""What a campaign measured, and the file that keeps it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import packmul
from packmul.bench.machine import Limits, Machine
from packmul.bench.report import write_whole

_VERSION = 1
MANY_ROWS = 512


def is_quantized(format: str) -> bool:
    return format not in ("f16", "bf16", "f32")


def is_of_floats(format: str) -> bool:
    """Of 8 bits or more."""
    return not is_quantized(format) or "fp8" in format


@dataclasses.dataclass(frozen=True)
class Cell:
    """One format, shape and row count. Times are seconds a product, or None if not measured."""

    format: str
    outputs: int
    inputs: int
    rows: int
    weight_bytes: int
    packmul: float
    ggml: float | None = None
    dense_bf16: float | None = None
    read: float | None = None
    """Of only reading the weight."""
    peak: float | None = None
    """Of only multiplying as often, in int8 or, for a format of floats, in bfloat16."""
    one_thread: float | None = None
    peak_on_one_thread: float | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def gop_s(self) -> float:
        return 2e-9 * self.rows * self.outputs * self.inputs / self.packmul

    def speed_over(self, peer: str) -> float | None:
        seconds: float | None = getattr(self, peer)
        return None if seconds is None else seconds / self.packmul

    def __str__(self) -> str:
        rows = f"{self.rows:,} row{'s' * (self.rows > 1)}"
        return f"{self.format}, {self.outputs} x {self.inputs}, {rows}"


@dataclasses.dataclass
class Results:
    machine: Machine
    cells: list[Cell]

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps({"version": _VERSION} | dataclasses.asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored: dict[str, Any] = json.loads(path.read_text())
            if stored["version"] != _VERSION:
                raise ValueError(f"its version is {stored['version']}, not {_VERSION}")
            machine = stored["machine"] | {"limits": Limits(**stored["machine"]["limits"])}
            cells = [Cell(**cell) for cell in stored["cells"]]
            return cls(Machine(**machine), cells)
        except (KeyError, TypeError, ValueError) as error:
            raise packmul.Error(f"{path} holds no results of a campaign: {error}") from error
