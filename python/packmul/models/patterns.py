"""The filters and glob patterns with which users choose layers."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from packmul._native import Error

LayerFilter = Callable[[str, nn.Module], bool]

_WILDCARDS = frozenset("*?[")


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise Error(f"filter must be a function of (name, module), not {filter!r}")


def passes_filter(filter: LayerFilter | None, name: str, layer: nn.Module) -> bool:
    try:
        return filter is None or bool(filter(name, layer))
    except Exception as error:
        raise Error(f"the filter raised {error!r} on layer {name!r}") from error


class Patterns:
    """A pattern fits a whole name, or its end after a dot.

    Those without wildcards are looked up, since there may be one for each layer.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._ranks = {pattern: rank for rank, pattern in enumerate(patterns)}
        self._globs = [it for it in self._ranks if not _WILDCARDS.isdisjoint(it)]
        self._plain = self._ranks.keys() - self._globs

    def first(self, *names: str) -> str | None:
        """The earliest that fits any of the names."""
        return min(self._fitting(names), key=self._ranks.__getitem__, default=None)

    def unused(self, names: Iterable[str]) -> list[str]:
        """Those that fit none of the names."""
        used = set(self._fitting(names))
        return [pattern for pattern in self._ranks if pattern not in used]

    def _fitting(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            ends = (name.split(".", dots)[-1] for dots in range(name.count(".") + 1))
            yield from self._plain.intersection(ends)
            for glob in self._globs:
                if fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}"):
                    yield glob


def nearest_names(pattern: str, names: Sequence[str]) -> str:
    """The end of an error for a pattern that matches none of the names."""
    nearest = difflib.get_close_matches(pattern, names, cutoff=0)
    return f"; the nearest are {', '.join(nearest)}" if nearest else ""
