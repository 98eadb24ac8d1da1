"""Measures each format at each row count, beside dense bf16, ggml and int4's own peers."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from packmul.bench.contenders import (
    FEW_ROWS,
    DensePeer,
    Precision,
    QuantizedWeight,
    gaussian,
    random_weight,
)
from packmul.bench.int4_peers import Int4Peers
from packmul.bench.timing import Timing


@dataclasses.dataclass(frozen=True)
class Settings:
    formats: Sequence[str]
    rows: Sequence[int]
    shape: tuple[int, int]
    """Outputs, then inputs."""
    precision: Precision
    seconds: float
    """How long each contender runs in each cell."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """One format at one row count."""

    format: str
    rows: int
    public_bytes: int
    operations: int
    copies: int
    packmul: Timing
    dense_bf16: Timing
    ggml: dict[str, Timing]
    """By buffer type. Empty without ggml."""
    read: Timing | None
    """Of only reading the weight, in the fastest pattern. Measured for one row."""
    int4_peers: dict[str, Timing] = dataclasses.field(default_factory=dict)

    @property
    def share_of_read_bandwidth(self) -> float | None:
        return None if self.read is None else self.read.seconds / self.packmul.seconds

    @property
    def gb_s(self) -> float:
        """The rate at which packmul goes through the weight's public bytes."""
        return self.public_bytes / self.packmul.seconds / 1e9

    @property
    def gop_s(self) -> float:
        return self.operations / self.packmul.seconds / 1e9

    @property
    def best_ggml_path(self) -> str | None:
        return min(self.ggml, key=lambda path: self.ggml[path].seconds, default=None)

    @property
    def ggml_seconds(self) -> float | None:
        return min((timing.seconds for timing in self.ggml.values()), default=None)

    @property
    def speedup_over_ggml(self) -> float | None:
        return None if self.ggml_seconds is None else self.ggml_seconds / self.packmul.seconds

    @property
    def speedup_over_dense(self) -> float:
        return self.dense_bf16.seconds / self.packmul.seconds


def measure(settings: Settings, with_ggml: bool) -> Iterator[Cell]:
    """Yields the cells as they are measured, one format after another."""
    values = random_weight(settings.shape)
    rotate = min(settings.rows) <= FEW_ROWS
    dense = DensePeer(values, torch.bfloat16, rotate)
    for fmt in settings.formats:
        weight = QuantizedWeight(values, fmt, rotate)
        int4 = Int4Peers(weight.packed, rotate) if weight.packed.format == "int4" else None
        for rows in settings.rows:
            yield _measure_cell(settings, weight, dense, int4, rows, with_ggml)


def _measure_cell(
    settings: Settings,
    weight: QuantizedWeight,
    dense: DensePeer,
    int4: Int4Peers | None,
    rows: int,
    with_ggml: bool,
) -> Cell:
    outputs, inputs = settings.shape
    x = gaussian(rows, inputs)
    reference = weight.reference(x)
    ours = weight.packmul_contender(x, reference, settings.precision)
    theirs = weight.ggml_contenders(x, reference) if with_ggml else {}
    readers = weight.read_contenders() if rows == 1 else []
    others = int4.contenders(x, reference) if int4 else []
    contenders = [ours, *readers, *theirs.values(), *others]
    dense_timing, timings = dense.race_against(contenders, rows, settings.seconds)
    reads = [timings[reader.name] for reader in readers]
    return Cell(
        format=weight.format,
        rows=rows,
        public_bytes=weight.public_bytes,
        operations=2 * rows * outputs * inputs,
        copies=weight.copies if rows <= FEW_ROWS else 1,
        packmul=timings[ours.name],
        dense_bf16=dense_timing,
        ggml={path: timings[contender.name] for path, contender in theirs.items()},
        read=min(reads, key=lambda timing: timing.seconds, default=None),
        int4_peers={peer.name: timings[peer.name] for peer in others},
    )
