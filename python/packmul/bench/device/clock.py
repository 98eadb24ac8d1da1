"""Times contenders on a device. On CUDA that is by events around the replays of a graph."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from packmul.bench import timing
from packmul.bench.timing import Contender, Timing

_ROUNDS = 7
# Beside this, the gap between two replays does not count.
_SHORTEST_GRAPH_SECONDS = 500e-6
# Likewise the wait for the last of so many eager calls.
_EAGER_CALLS = 32


def race(
    contenders: Sequence[Contender],
    calls: Sequence[int],
    seconds: float,
    device: torch.device,
    eager: bool = False,
) -> dict[str, Timing]:
    """Each contender passes through all the copies of its weight in its number of `calls`."""
    if device.type == "cuda" and not eager:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # Each graph of the last race had a pool of its own.
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(device)):
                return race_graphs(contenders, calls, seconds)
    if device.type != "cpu":
        count = _EAGER_CALLS if eager else 1
        contenders = [
            replace(it, run=_awaited(it.run, count, device), products=count) for it in contenders
        ]
    return timing.race(contenders, seconds)


def race_graphs(
    contenders: Sequence[Contender], calls: Sequence[int], seconds: float
) -> dict[str, Timing]:
    """The host only queues the turns, so the GPU never waits for it within one."""
    graphs = [_Graph(*it, seconds / _ROUNDS) for it in zip(contenders, calls, strict=True)]
    order = list(graphs)
    order[-1].queue(1)
    for _ in range(_ROUNDS):
        for graph in order:
            graph.take_turn()
        order.reverse()
    torch.cuda.synchronize()
    return {it.name: graph.timing() for it, graph in zip(contenders, graphs, strict=True)}


class _Graph:
    """Some calls of a contender. What is checked is the result of a replay."""

    def __init__(self, contender: Contender, calls: int, turn_seconds: float) -> None:
        seconds = self._capture(contender, calls)
        if seconds < _SHORTEST_GRAPH_SECONDS:
            seconds = self._capture(contender, calls * math.ceil(_SHORTEST_GRAPH_SECONDS / seconds))
        self._replays = math.ceil(turn_seconds / seconds)
        self._turns: list[tuple[Any, Any]] = []

    def _capture(self, contender: Contender, calls: int) -> float:
        """Returns the time of a replay."""
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls
        with contender.context():
            contender.run()  # It may load kernels and constants, which no capture can.
            torch.cuda.synchronize()
            self._graph.capture_begin()
            try:
                for _ in range(calls - 1):
                    contender.run()
                result = contender.run()
            finally:
                self._graph.capture_end()
        self.queue(1)
        trial = self.queue(1)
        torch.cuda.synchronize()
        self._error = timing.check(contender, result)
        return _seconds(trial)

    def queue(self, replays: int) -> tuple[Any, Any]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        return start, end

    def take_turn(self) -> None:
        self._turns.append(self.queue(self._replays))

    def timing(self) -> Timing:
        seconds = statistics.median(map(_seconds, self._turns)) / (self._replays * self._calls)
        return Timing(seconds, len(self._turns), self._error)


def _seconds(events: tuple[Any, Any]) -> float:
    return float(events[0].elapsed_time(events[1])) / 1e3


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """The default stream cannot be captured, and each new one costs cuBLAS a workspace."""
    return torch.cuda.Stream(device)


def _awaited(run: Callable[[], Any], count: int, device: torch.device) -> Callable[[], Any]:
    def call() -> Any:
        for _ in range(count):
            result = run()
        torch.accelerator.synchronize(device)
        return result

    return call
