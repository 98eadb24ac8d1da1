"""The glob patterns with which users name layers."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits the whole name, or its end after a dot."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def nearest_names(pattern: str, names: Sequence[str]) -> str:
    """The end of an error for a pattern that matches none of the names."""
    nearest = difflib.get_close_matches(pattern, names, cutoff=0)
    return f"; the nearest are {', '.join(nearest)}" if nearest else ""
