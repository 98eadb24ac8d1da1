"""`packmul bench MODEL` for a workload: each contender's time for a call, beside its error."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import packmul
from packmul._base.text import cause_of, size_text
from packmul.bench.table import Table, figure
from packmul.bench.timing import Contender, Timing, race
from packmul.bench.workloads import Forward
from packmul.models.slots import stored_bytes

# The error of zeros. A peer has no bound: its error is shown, whatever it is.
_TOLERANCE = 1.0


@dataclasses.dataclass(frozen=True)
class Result:
    """A contender in its fastest way."""

    case: str
    contender: str
    way: str
    timing: Timing
    speedup: float
    """Its time over packmul's."""

    def to_json(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name != "timing"} | vars(self.timing)


class Bench:
    """A workload's contenders. `notes` says what is measured, and what is left out and why."""

    def __init__(self, workload: Forward, format: str, peer_models: Path | None = None) -> None:
        self._case, models = workload.case, workload.models(format)
        packed = models.pop("packmul")
        workload.call(packed)()  # The first call prepares the model.
        ours = dataclasses.replace(workload.contender("packmul", packed), tolerance=_TOLERANCE)
        self._contenders = [ours]
        for name, model in models.items():
            self._contenders += _layouts(workload.contender(name, model), model)
        size = size_text(sum(map(stored_bytes, packed.parameters())))
        self.notes = [f"Model: {type(packed).__name__} of {size}. {packmul.fuse(packed)}"]

        if peer_models:
            peer_models.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for name, prepare in workload.peers().items():
            try:
                self._contenders += prepare(peer_models or Path(self._scratch.name))
            except Exception as error:  # Each converter raises its own types.
                self.notes.append(f"{name} is not measured: {cause_of(error)}")

    def table(self, seconds: float, in_decibels: bool = False) -> Table[Result]:
        def error(result: Result) -> str:
            if not in_decibels:
                return f"{result.timing.error:.1%}"
            return f"{-20 * math.log10(it):.1f} dB" if (it := result.timing.error) else "none"

        width = max(len(it.name) for it in self._contenders)
        columns: dict[str, Callable[[Result], str]] = {
            "contender".ljust(width): lambda it: f"{it.contender} {it.way}".strip(),
            "ms a call": lambda it: figure(1000 * it.timing.seconds),
            "error".rjust(7): error,
            "time over packmul's": lambda it: f"{it.speedup:.2f}",
        }
        return Table(self._case, columns, self._results(seconds))

    def _results(self, seconds: float) -> Iterator[Result]:
        with self._scratch:
            timings = race(self._contenders, seconds)
        ways: dict[str, list[Result]] = {}
        for name, timing in timings.items():
            contender, _, way = name.partition(" ")
            speedup = timing.seconds / timings["packmul"].seconds
            result = Result(self._case, contender, way, timing, speedup)
            ways.setdefault(contender, []).append(result)
        yield from (min(results, key=lambda it: it.speedup) for results in ways.values())


def _layouts(contender: Contender, model: Any) -> list[Contender]:
    """PyTorch's convolutions are often faster with the channels last."""
    if sum(isinstance(it, nn.Conv2d) for it in model.modules()) < 2:  # One only embeds patches.
        return [contender]

    @contextlib.contextmanager
    def laid_out(layout: torch.memory_format) -> Iterator[None]:
        model.to(memory_format=layout)
        yield

    ways = {"": torch.contiguous_format, " channels last": torch.channels_last}
    return [
        dataclasses.replace(contender, name=contender.name + way, context=partial(laid_out, layout))
        for way, layout in ways.items()
    ]
