"""Finds a peer's best setting: one choice at a time, each in the shortest case that shows it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from packmul import Error
from packmul.bench.engines import Case, Peer, Rehearsal, Setting
from packmul.bench.timing import apart_from_other_threads

SHORT_CONTEXT = 16
# From here on, attention is enough of the time for a trial to show the cache's type.
_LONG_CONTEXT = 1024
_SMALL_BATCHES = 256, 128
_LARGE_BATCHES = 1024, 2048
# Times over the fastest: nearly a tie, what noise often does to a turn, and what it seldom does.
_CLOSE, _NOISE, _HOPELESS = 1.03, 1.1, 1.5


class Search:
    """`rehearse` gives packmul's run of a case. A turn fills about `seconds` of packmul's."""

    def __init__(self, peer: Peer, rehearse: Callable[[Case], Rehearsal], seconds: float) -> None:
        self.peer, self._rehearse, self._seconds = peer, rehearse, seconds
        self._races: dict[tuple[Case, tuple[Setting, ...]], dict[Setting, float]] = {}
        self._trials: list[dict[str, Any]] = []

    def finalists(self, case: Case) -> list[Setting]:
        """The one or two settings that are worth timing in the case itself, the likelier first."""
        short = shortened(case)
        best = self.best(short, Setting(), Setting(repacking=False))
        if self.peer.has_merging:
            best = self.best(short, best, best._replace(merging=True))
        if not case.steps:
            best = self._with_best_batch(best, case, _SMALL_BATCHES)
        without_flash = best._replace(flash_attention=False)
        if case.prompt < _LONG_CONTEXT:
            return [best, without_flash]

        trial = dataclasses.replace(case, prompt=max(_LONG_CONTEXT, case.prompt // 4))
        # Only flash attention takes quantized values.
        settings = [best, without_flash, best._replace(key_cache="q8_0", value_cache="q8_0")]
        if not case.steps:
            return [self._with_best_batch(self.best(trial, *settings), case, _LARGE_BATCHES)]
        settings += [it._replace(key_cache="q8_0") for it in (best, without_flash)]
        # Attention is little of the trial's time, so a close runner-up may yet win.
        return _leaders(self._race(trial, *settings), _CLOSE)

    def best(self, case: Case, *settings: Setting) -> Setting:
        """The first is the best so far, and must run. Any other may fail."""
        return _leaders(self._race(case, *settings), 1)[0]

    def take_trials(self) -> list[dict[str, Any]]:
        """The turns since the last call."""
        trials, self._trials = self._trials, []
        return trials

    def _with_best_batch(self, best: Setting, case: Case, sizes: Sequence[int]) -> Setting:
        """Goes through the sizes for as long as each is clearly faster."""
        for size in sizes:
            trial = Case(min(case.prompt, max(size, Setting().micro_batch)))
            if trial.prompt > min(size, best.micro_batch):
                seconds = self._race(trial, best, best._replace(micro_batch=size))
                best, *close = _leaders(seconds, _CLOSE)
                if close or best.micro_batch != size:
                    break
        return best

    def _race(self, case: Case, *settings: Setting) -> dict[Setting, float]:
        """The seconds of each. After one turn, those that may be the fastest get a second."""
        if (case, settings) not in self._races:
            first = settings[0]
            seconds = {it: self._turn(case, it, may_fail=it != first) for it in settings}
            rivals = _leaders(seconds, _NOISE)
            # One slow turn must not unseat the best so far.
            if seconds[first] <= _HOPELESS * seconds[rivals[0]]:
                rivals.append(first)
            again = [it for it in reversed(settings) if it in rivals]
            for setting in again if len(again) > 1 else ():
                seconds[setting] = min(seconds[setting], self._turn(case, setting, may_fail=False))
            self._races[case, settings] = seconds
        return self._races[case, settings]

    def _turn(self, case: Case, setting: Setting, may_fail: bool) -> float:
        """Not every model and processor can have every setting, or gets right results with it."""
        rehearsal = self._rehearse(case)
        self._trials.append(trial := {"case": str(case), "setting": str(setting)})
        try:
            with apart_from_other_threads():
                seconds = min(self.peer.time(rehearsal, rehearsal.repeats(self._seconds), setting))
        except Error as error:
            if not may_fail:
                raise
            self._trials[-1] = trial | {"error": str(error)}
            return math.inf
        self._trials[-1] = trial | {"tokens_per_second": case.timed_tokens / seconds}
        return seconds


def _leaders(seconds: dict[Setting, float], margin: float) -> list[Setting]:
    """The fastest, and the next if it is within the margin."""
    ranking = sorted(seconds, key=seconds.__getitem__)
    return [it for it in ranking[:2] if seconds[it] <= margin * seconds[ranking[0]]]


def shortened(case: Case) -> Case:
    """With the same products: a longer prompt only repeats those of its first batch."""
    longest = SHORT_CONTEXT if case.steps else Setting().micro_batch
    return dataclasses.replace(case, prompt=min(case.prompt, longest))
