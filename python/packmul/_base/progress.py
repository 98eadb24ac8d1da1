"""A progress bar over weights."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 10


def progress_bar(action: str, weights: int, enabled: bool) -> tqdm[Any]:
    """Lively on a terminal; in a log it shows only during long work, and seldom."""
    pause = 0 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    return tqdm(
        desc=action,
        total=weights,
        unit=" weights",
        unit_scale=True,
        disable=not enabled,
        delay=pause,
        mininterval=pause or 0.1,
    )
