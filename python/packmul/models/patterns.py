"""The filters and glob patterns with which users choose layers."""

import difflib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from packmul._native import Error

LayerFilter = Callable[[str, nn.Module], bool]


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise Error(f"filter must be a function of (name, module), not {filter!r}")


def passes_filter(filter: LayerFilter | None, name: str, layer: nn.Module) -> bool:
    try:
        return filter is None or bool(filter(name, layer))
    except Exception as error:
        raise Error(f"the filter raised {error!r} on layer {name!r}") from error


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits the whole name, or its end after a dot."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def nearest_names(pattern: str, names: Sequence[str]) -> str:
    """The end of an error for a pattern that matches none of the names."""
    nearest = difflib.get_close_matches(pattern, names, cutoff=0)
    return f"; the nearest are {', '.join(nearest)}" if nearest else ""
