"""Shows how far packing or loading has come."""

from __future__ import annotations

import sys
import time
from itertools import accumulate

_SECONDS_BETWEEN_LOG_LINES = 5.0


class Progress:
    """One line rewritten in place on a terminal; a line now and then in a log or a notebook."""

    def __init__(self, sizes: list[int], *, enabled: bool, action: str = "Packing") -> None:
        self._action = action
        self._sums = [0, *accumulate(sizes)]
        self._count = len(sizes)
        self._done = 0
        self._stream = sys.stderr if enabled and sizes else None
        self._in_place = self._stream is not None and self._stream.isatty()
        self._shown_at = time.monotonic()

    def __enter__(self) -> Progress:
        if self._in_place:
            self._show()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._in_place:
            print(file=self._stream)

    def advance(self) -> None:
        self._done += 1
        is_due = time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LOG_LINES
        if self._in_place or is_due or self._done == self._count:
            self._show()

    def _show(self) -> None:
        if self._stream is None:
            return
        share = self._sums[min(self._done, self._count)] / max(1, self._sums[-1])
        line = f"{self._action} weights: {share:4.0%} ({self._done} of {self._count})"
        self._stream.write(f"\r{line}" if self._in_place else f"{line}\n")
        self._stream.flush()
        self._shown_at = time.monotonic()
