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
# Noise seldom makes a turn so much slower than the fastest.
_HOPELESS = 1.5


class Search:
    """`rehearse` gives packmul's run of a case. A turn fills about `seconds` of packmul's."""

    def __init__(self, peer: Peer, rehearse: Callable[[Case], Rehearsal], seconds: float) -> None:
        self.peer, self._rehearse, self._seconds = peer, rehearse, seconds
        self._rankings: dict[tuple[Case, tuple[Setting, ...]], list[Setting]] = {}
        self._trials: list[dict[str, Any]] = []

    def finalists(self, case: Case) -> list[Setting]:
        """The one or two settings that are worth timing in the case itself, the likelier first."""
        best = self._for_products(shortened(case))
        without_flash = best._replace(flash_attention=False)
        if case.prompt < _LONG_CONTEXT:
            return [best, without_flash]

        trial = dataclasses.replace(case, prompt=max(_LONG_CONTEXT, case.prompt // 4))
        # Only flash attention takes quantized values.
        settings = [best, without_flash, best._replace(key_cache="q8_0", value_cache="q8_0")]
        if case.steps:
            settings += [it._replace(key_cache="q8_0") for it in (best, without_flash)]
            # Attention is little of the trial's time, so the runner-up may yet win.
            return self.rank(trial, settings)[:2]
        best = self.rank(trial, settings)[0]
        for size in _LARGE_BATCHES:
            larger = best._replace(micro_batch=size)
            if size > case.prompt or self.rank(Case(size), [best, larger])[0] == best:
                break
            best = larger
        return [best]

    def rank(self, case: Case, settings: Sequence[Setting]) -> list[Setting]:
        """Those that run, fastest first. The first is the best so far, and must run."""
        key = case, tuple(settings)
        if key not in self._rankings:
            seconds = {it: self._turn(case, it, may_fail=it != settings[0]) for it in settings}
            leaders = sorted(settings, key=seconds.__getitem__)[:2]
            # One slow turn must not unseat the best so far.
            close = [it for it in reversed(settings) if it in leaders or it == settings[0]]
            close = [it for it in close if seconds[it] <= _HOPELESS * seconds[leaders[0]]]
            for setting in close if len(close) > 1 else ():
                seconds[setting] = min(seconds[setting], self._turn(case, setting, may_fail=False))
            working = (it for it in settings if math.isfinite(seconds[it]))
            self._rankings[key] = sorted(working, key=seconds.__getitem__)
        return self._rankings[key]

    def take_trials(self) -> list[dict[str, Any]]:
        """The turns since the last call."""
        trials, self._trials = self._trials, []
        return trials

    def _for_products(self, case: Case) -> Setting:
        best = self.rank(case, [Setting(), Setting(repacking=False)])[0]
        if self.peer.has_merging:
            best = self.rank(case, [best, best._replace(merging=True)])[0]
        smaller = [best._replace(micro_batch=it) for it in _SMALL_BATCHES if it < case.prompt]
        return self.rank(case, [best, *smaller])[0] if smaller else best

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


def shortened(case: Case) -> Case:
    """With the same products: a longer prompt only repeats those of its first batch."""
    longest = SHORT_CONTEXT if case.steps else Setting().micro_batch
    return dataclasses.replace(case, prompt=min(case.prompt, longest))
