"""The clock of all benchmarks.

It checks contenders, then times them in turns, so that a noisy machine treats them alike. On CUDA
it times the replays of a graph by events, and elsewhere the calls by the host's clock.
"""

import contextlib
import dataclasses
import functools
import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from packmul import Error

_ROUNDS = 30
_FEWEST_SAMPLES = 3
_SHORTEST_SAMPLE_SECONDS = 100e-6
_GRAPH_ROUNDS = 7
# Beside this, the gap between two replays does not count.
_SHORTEST_GRAPH_SECONDS = 500e-6
# Likewise the wait for the last of so many eager calls.
_EAGER_CALLS = 32
_HOST = torch.device("cpu")
# A way that takes so many times as long as its engine's fastest gets no more turns.
_OUT_OF_THE_RACE = 1.1

_Way = TypeVar("_Way")


class WrongResultError(Error):
    """A contender's result is too far from the reference for its time to mean anything."""


@dataclasses.dataclass(frozen=True)
class Contender:
    """A call to time, and the result that it must give."""

    name: str
    """A peer, or a peer and one of its ways after a space, such as `ggml CPU_REPACK`."""
    run: Callable[[], Any]
    """Returns a tensor or an array."""
    reference: torch.Tensor
    tolerance: float
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered around each turn, outside the timed calls."""
    values: Callable[[Any], torch.Tensor] = torch.as_tensor
    """What a result stands for."""
    products: float = 1
    """How many a call does. Its time is that of one."""
    copies: int = 1
    """In so many calls it passes through all the copies of its weight."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median time of a call, and the error that its check found."""

    seconds: float
    samples: int
    error: float


def race(
    contenders: Sequence[Contender],
    seconds: float,
    patience: float = 30,
    device: torch.device = _HOST,
    eager: bool = False,
) -> dict[str, Timing]:
    """Times each contender for about `seconds`, or up to `patience` if a few calls need that.

    With `eager`, the calls on a device come from Python in a row, and no graph holds them.
    """
    if device.type == "cuda" and not eager:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # Each graph of the last race had a pool of its own.
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(device)):
                return race_graphs(contenders, seconds)
    if device.type != "cpu":
        contenders = [_awaited(it, _EAGER_CALLS if eager else 1, device) for it in contenders]
    runners = [_Runner(contender, patience) for contender in contenders]
    order = list(runners)
    with _without_garbage_collection():
        for _ in range(_ROUNDS):
            for runner in order:
                if not runner.has_had_enough(seconds):
                    runner.take_turn(seconds / _ROUNDS)
            order.reverse()
    return {runner.contender.name: runner.timing() for runner in runners}


def race_graphs(contenders: Sequence[Contender], seconds: float) -> dict[str, Timing]:
    """The host only queues the turns, so the GPU never waits for it within one."""
    graphs = [_Graph(it, it.copies, seconds / _GRAPH_ROUNDS) for it in contenders]
    order = list(graphs)
    order[-1].queue(1)
    for _ in range(_GRAPH_ROUNDS):
        for graph in order:
            graph.take_turn()
        order.reverse()
    torch.cuda.synchronize()
    return {it.name: graph.timing() for it, graph in zip(contenders, graphs, strict=True)}


def race_long_calls(
    engines: Mapping[str, Mapping[_Way, Callable[[], list[float]]]], rounds: int
) -> dict[str, dict[_Way, list[float]]]:
    """The seconds of each turn, for ways that time some calls by their own clocks.

    A turn's fastest call counts, since its first one may find cold buffers.
    """
    turns = {name: {way: list[float]() for way in ways} for name, ways in engines.items()}
    order = [(name, way) for name, ways in engines.items() for way in ways]
    for _ in range(rounds):
        for name, way in order:
            with apart_from_other_threads():
                turns[name][way].append(min(engines[name][way]()))
        fastest = {name: min(map(min, ways.values())) for name, ways in turns.items()}
        order = [
            (name, way)
            for name, way in reversed(order)
            if min(turns[name][way]) <= _OUT_OF_THE_RACE * fastest[name]
        ]
    return turns


def check(contender: Contender, result: Any) -> float:
    """The relative L2 error of a result. Raises if it is beyond the contender's tolerance."""
    values, reference = contender.values(result).double(), contender.reference.double()
    if values.shape != reference.shape:
        raise WrongResultError(
            f"{contender.name} gave shape {tuple(values.shape)}, not {tuple(reference.shape)}"
        )
    distance = (values - reference).norm()
    error = float(distance / reference.norm()) if distance != 0 else 0.0  # a checksum may be 0
    if math.isnan(error) or error > contender.tolerance:
        raise WrongResultError(
            f"{contender.name} gave a wrong result: "
            f"its error is {error:.3g}, and at most {contender.tolerance:.3g} is allowed"
        )
    return error


@contextlib.contextmanager
def apart_from_other_threads() -> Iterator[None]:
    """The context for a contender with threads of its own: idle thread teams spin for a while."""
    _wait_until_idle()
    yield
    _wait_until_idle()


class _Runner:
    """A contender that has passed its check, and its samples so far."""

    def __init__(self, contender: Contender, patience: float) -> None:
        self.contender, self._patience = contender, patience
        with contender.context():
            start = time.perf_counter()
            result = contender.run()
            self._latest = time.perf_counter() - start
        self._error = check(contender, result)
        # A call this long gains nothing from a warm-up, and is too dear to throw away.
        self._samples = [self._latest] if self._latest > patience else []
        self._spent = sum(self._samples)

    def has_had_enough(self, seconds: float) -> bool:
        if self._spent > max(self._patience, 2 * seconds):
            return True
        return self._spent > 2 * seconds and len(self._samples) >= _FEWEST_SAMPLES

    def take_turn(self, seconds: float) -> None:
        run, clock = self.contender.run, time.perf_counter
        with self.contender.context():
            if self._latest < seconds:
                run()  # The last contender has evicted this one's code and activations.
            began = clock()
            while True:
                # Very short calls are timed in batches, so that reading the clock does not count.
                calls = math.ceil(_SHORTEST_SAMPLE_SECONDS / max(self._latest, 1e-7))
                start = clock()
                for _ in range(calls):
                    run()
                end = clock()
                self._latest = (end - start) / calls
                self._samples.append(self._latest)
                if end - began + self._latest / 2 > seconds:
                    break
        self._spent += end - began

    def timing(self) -> Timing:
        seconds = statistics.median(self._samples) / self.contender.products
        return Timing(seconds, len(self._samples), self._error)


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
        self._error = check(contender, result)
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


def _awaited(contender: Contender, count: int, device: torch.device) -> Contender:
    run = contender.run

    def call() -> Any:
        for _ in range(count):
            result = run()
        torch.accelerator.synchronize(device)
        return result

    return dataclasses.replace(contender, run=call, products=count)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _wait_until_idle() -> None:
    nap = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


@contextlib.contextmanager
def without_speculation() -> Iterator[None]:
    name = "PACKMUL_SPECULATE"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
