"""The progress bar of all long work."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 5


def progress_bar(action: str, total: int, enabled: bool, unit: str = "weights") -> tqdm[Any]:
    """Lively on a terminal; in a log it shows only during long work, and seldom."""
    pause = 0 if sys.stderr and sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    return tqdm(
        desc=action,
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "weights",
        disable=not (enabled and total and sys.stderr),
        delay=pause,
        mininterval=pause or 0.1,
    )
