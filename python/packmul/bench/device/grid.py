"""Measures each format at each row count, beside dense bf16 and PyTorch's other ways."""

import dataclasses
from collections.abc import Iterator

import torch

from packmul.bench.contenders import gaussian
from packmul.bench.device import clock
from packmul.bench.device.hardware import Hardware
from packmul.bench.device.low_bit_peers import LowBitPeers
from packmul.bench.device.weights import Dense, Entry, OnDevice, Quantized
from packmul.bench.grid import Settings
from packmul.bench.timing import Timing


@dataclasses.dataclass(frozen=True)
class Cell:
    """One format at one row count."""

    format: str
    rows: int
    weight_bytes: int
    copies: int
    packmul: Timing
    dense_bf16: Timing
    plain: Timing | None
    """packmul's own PyTorch operators."""
    diffusers: Timing | None
    low_bit_peers: dict[str, Timing]
    """PyTorch's int4, int8 and FP8 products, where they run."""
    eager: dict[str, Timing]
    """On CUDA, packmul and dense bf16 once more, without a graph."""
    share_of_bandwidth: float | None
    """For one row."""
    speedup_over_dense_bf16: float
    speedup_over_operators: float | None
    """Over the faster of `plain` and `diffusers`."""


def measure(hardware: Hardware, settings: Settings, with_operators: bool = True) -> Iterator[Cell]:
    """Yields the cells as they are measured, one format after another."""
    device = torch.device(hardware.device)
    source = OnDevice(settings.shape, device, hardware.cache_bytes)
    dense, peers = Dense(source), LowBitPeers(source)
    inputs = [gaussian(rows, settings.shape[1]).bfloat16().to(device) for rows in settings.rows]
    for name in settings.formats:
        weight = Quantized(source, name)
        for x in inputs:
            both = {"packmul": weight.packmul_entry(x, settings.precision), "bf16": dense.entry(x)}
            low_bits = peers.entries(x)
            operators = [weight.plain_entry(x)] if with_operators else []
            if with_operators and not hardware.diffusers_missing:
                operators += weight.diffusers_entries(x)
            entries = {**both, **low_bits, **{it[0].name: it for it in operators}}
            timings = race(entries, settings.seconds, device)
            ours, bf16 = timings["packmul"], timings["bf16"]
            decoders = [timings[contender.name] for contender, _ in operators]
            gb_s = weight.nbytes / ours.seconds / 1e9
            yield Cell(
                format=name,
                rows=len(x),
                weight_bytes=weight.nbytes,
                copies=both["packmul"][1],
                packmul=ours,
                dense_bf16=bf16,
                plain=decoders[0] if decoders else None,
                diffusers=min(decoders[1:], key=lambda it: it.seconds, default=None),
                low_bit_peers={peer: timings[peer] for peer in low_bits},
                eager=race(both, settings.seconds, device, eager=True) if x.is_cuda else {},
                share_of_bandwidth=gb_s / hardware.gb_s if len(x) == 1 else None,
                speedup_over_dense_bf16=bf16.seconds / ours.seconds,
                speedup_over_operators=min(
                    (it.seconds / ours.seconds for it in decoders), default=None
                ),
            )


def race(
    entries: dict[str, Entry], seconds: float, device: torch.device, eager: bool = False
) -> dict[str, Timing]:
    contenders, calls = zip(*entries.values(), strict=True)
    timings = clock.race(contenders, calls, seconds, device, eager)
    return dict(zip(entries, timings.values(), strict=True))
