"""Measures each format at each row count, beside dense bf16 and decoding with PyTorch operators."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from packmul.bench.contenders import gaussian
from packmul.bench.device import clock
from packmul.bench.device.hardware import Hardware
from packmul.bench.device.weights import Dense, Entry, OnDevice, Quantized
from packmul.bench.grid import Settings
from packmul.bench.timing import Timing

TARGET_SHAPE = 8192, 8192
LEAST_SHARE_OF_BANDWIDTH = 0.8
LEAST_SPEEDUP, FEW_ROWS = 3, 16
MOST_TIME_OF_DENSE, MANY_ROWS = 1.1, 4096


@dataclasses.dataclass(frozen=True)
class Cell:
    """One format at one row count."""

    format: str
    rows: int
    weight_bytes: int
    copies: int
    packmul: Timing
    dense_bf16: Timing
    plain: Timing
    """packmul's own PyTorch operators."""
    diffusers: Timing | None
    share_of_bandwidth: float | None
    """For one row."""
    speedup_over_dense_bf16: float
    speedup_over_operators: float
    """Over the faster of `plain` and `diffusers`."""
    missed: list[str] = dataclasses.field(default_factory=list)


def has_kernel_targets(hardware: Hardware, settings: Settings) -> bool:
    is_cuda = hardware.device.startswith("cuda")
    return is_cuda and hardware.backend != "torch" and settings.shape == TARGET_SHAPE


def missed_targets(hardware: Hardware, settings: Settings, cell: Cell) -> list[str]:
    met = {}
    if hardware.backend == "torch" and cell.diffusers:
        met["diffusers"] = cell.packmul.seconds <= cell.diffusers.seconds
    if has_kernel_targets(hardware, settings):
        if cell.share_of_bandwidth is not None:
            met["bandwidth"] = cell.share_of_bandwidth >= LEAST_SHARE_OF_BANDWIDTH
        if cell.rows <= FEW_ROWS:
            met["operators"] = cell.speedup_over_operators >= LEAST_SPEEDUP
        if cell.rows >= MANY_ROWS:
            met["bf16"] = cell.packmul.seconds <= MOST_TIME_OF_DENSE * cell.dense_bf16.seconds
    return [name for name, is_met in met.items() if not is_met]


def measure(hardware: Hardware, settings: Settings) -> Iterator[Cell]:
    """Yields the cells as they are measured, one format after another."""
    device = torch.device(hardware.device)
    source = OnDevice(settings.shape, device, hardware.cache_bytes)
    dense = Dense(source)
    inputs = [gaussian(rows, settings.shape[1]).bfloat16().to(device) for rows in settings.rows]
    for name in settings.formats:
        weight = Quantized(source, name)
        for x in inputs:
            entries = [weight.packmul_entry(x, settings.precision), dense.entry(x)]
            entries.append(weight.plain_entry(x))
            entries += [] if hardware.diffusers_missing else weight.diffusers_entries(x)
            ours, bf16, plain, *public = race(entries, settings.seconds, device)
            gb_s = weight.nbytes / ours.seconds / 1e9
            cell = Cell(
                format=name,
                rows=len(x),
                weight_bytes=weight.nbytes,
                copies=entries[0][1],
                packmul=ours,
                dense_bf16=bf16,
                plain=plain,
                diffusers=min(public, key=lambda it: it.seconds, default=None),
                share_of_bandwidth=gb_s / hardware.gb_s if len(x) == 1 else None,
                speedup_over_dense_bf16=bf16.seconds / ours.seconds,
                speedup_over_operators=min(it.seconds for it in (plain, *public)) / ours.seconds,
            )
            yield dataclasses.replace(cell, missed=missed_targets(hardware, settings, cell))


def race(entries: Sequence[Entry], seconds: float, device: torch.device) -> list[Timing]:
    contenders, calls = zip(*entries, strict=True)
    return list(clock.race(contenders, calls, seconds, device).values())
