"""`packmul bench MODEL`: a language model's tokens a second, beside llama.cpp and ik_llama.cpp."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import packmul
from packmul import Error
from packmul._base.text import size_text
from packmul.bench import ggml, language
from packmul.bench.engines import Case, IkLlamaCpp, LlamaCpp, Packmul, Peer, Setting
from packmul.bench.search import Search, shortened
from packmul.bench.table import Table, figure
from packmul.bench.timing import race_long_calls
from packmul.models import hub, prequantized
from packmul.models.slots import stored_bytes

_SETTING_WIDTH = len(str(Setting(True, True, 1024, "q8_0", "q8_0", True)))

_Ways = dict[Setting | None, Callable[[], list[float]]]


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    turns: dict[str, dict[Setting | None, list[float]]]
    """The seconds of each turn, by engine and setting."""
    trials: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    """What each peer's search tried for this case, and had not for an earlier one."""

    def best(self, engine: str) -> Setting | None:
        """Of those that lasted all rounds, since the others met only part of the noise."""
        turns = self.turns[engine]
        return min(turns, key=lambda it: (-len(turns[it]), statistics.median(turns[it])))

    def rate(self, engine: str) -> float:
        return self.case.timed_tokens / statistics.median(self.turns[engine][self.best(engine)])

    def speedup(self) -> float | None:
        rates = [self.rate(it) for it in self.turns if it != "packmul"]
        return self.rate("packmul") / max(rates) if rates else None

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {"case": str(self.case), **vars(self.case)}
        for engine, turns in self.turns.items():
            best = self.best(engine)
            result[engine] = {"tokens_per_second": self.rate(engine), "seconds": turns[best]}
            if best is not None:
                result[engine] |= best._asdict() | {"trials": self.trials[engine]}
        return result | {"speedup": self.speedup()}


class Bench:
    """A loaded model and its peers. `notes` says what is measured, and what is left out and why."""

    def __init__(self, model: Any, cases: Sequence[Case], seconds: float, rounds: int) -> None:
        if not model.can_generate():
            raise Error(f"a {type(model).__name__} cannot generate text, so it cannot be timed")
        self._ours, self._seconds, self._rounds = Packmul(model), seconds, rounds
        self._peers: list[Peer] = []
        self._rehearse = cache(self._ours.rehearse)
        room = language.context_length(model.config) or math.inf
        self._cases = [it for it in cases if it.prompt + it.steps < room]
        if not self._cases:
            raise Error(f"no case fits the model's context of {room:,} tokens")
        self._has_encoder = model.config.is_encoder_decoder
        size = size_text(sum(map(stored_bytes, model.parameters())))
        self.notes = [f"Model: {type(model).__name__} of {size}. {packmul.fuse(model)}"]
        if left_out := [str(it) for it in cases if it not in self._cases]:
            self.notes.append(f"Beyond its context of {room:,} tokens: {'; '.join(left_out)}")

    def add_peers(self, path: Path | None, has_llama_cpp: bool, ik: Path | None) -> None:
        """`path` is the GGUF whose very weights the model has."""
        if path is None or self._has_encoder:
            cause = "the peers need a GGUF of a causal language model, and no --format"
            if ik is not None:
                raise Error(f"--ik: {cause}")
            self.notes.append(f"packmul runs alone: {cause}. `packmul convert` writes one")
            return
        if has_llama_cpp:
            try:
                self._peers.append(LlamaCpp(path))
                self.notes.append(ggml.describe(packmul.backend()))
            except Error as error:
                self.notes.append(f"Not measured: {error}")
        if ik is not None:
            self._peers.append(IkLlamaCpp(path, ik))

    def table(self) -> Table[Result]:
        def of(engine: str, text: Callable[[Result, str], object]) -> Callable[[Result], str]:
            return lambda it: str(text(it, engine)) if engine in it.turns else ""

        peers = [it.name for it in self._peers]
        widest = max(len(str(it)) for it in self._cases)
        columns: dict[str, Callable[[Result], str]] = {
            "case".ljust(widest): lambda it: str(it.case)
        }
        for engine in "packmul", *peers:
            columns[engine] = of(engine, lambda it, name: figure(it.rate(name)))
        if peers:
            columns["x best peer"] = lambda it: f"{ratio:.2f}" if (ratio := it.speedup()) else ""
        for peer in peers:
            heading = f"{peer}'s best".rjust(_SETTING_WIDTH)
            columns[heading] = of(peer, Result.best)
        return Table("Tokens a second", columns, self._results())

    def _results(self) -> Iterator[Result]:
        self._ours.rehearse(shortened(self._cases[0]))  # The first call prepares the model.
        searches = [Search(it, self._rehearse, self._seconds) for it in self._peers]
        for case in self._cases:
            rehearsal = self._rehearse(case)
            repeats = rehearsal.repeats(self._seconds)
            engines: dict[str, _Ways] = {
                "packmul": {None: partial(self._ours.time, rehearsal, repeats)}
            }
            for peer, search in zip(self._peers, searches, strict=True):
                if peer.has_batches or case.sequences == 1:
                    run = partial(peer.time, rehearsal, repeats)
                    engines[peer.name] = {it: partial(run, it) for it in search.finalists(case)}
            trials = {it.peer.name: it.take_trials() for it in searches}
            yield Result(case, race_long_calls(engines, self._rounds), trials)


def load(
    source: str, gguf_file: str | None, format: str | None, usual_format: str
) -> tuple[Any, Path | None]:
    """The model and, if it has the very weights of a GGUF, that file."""
    if hub.is_gguf(source, {"gguf_file": gguf_file}):
        with hub.open_gguf(source, {"gguf_file": gguf_file}) as tensors:
            path = tensors.path
        return packmul.from_pretrained(path, format, progress=False), None if format else path
    source = hub.checked_source(source)
    if format is None and not prequantized.is_published(source, hub.load_config(source), {}):
        format = usual_format
    return packmul.from_pretrained(source, format, dtype=torch.float32, progress=False), None
