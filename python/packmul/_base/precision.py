"""The switch between "fast" and "exact" products."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from packmul._native import Error, Precision

_default_precision: Precision | None = None  # until the user chooses
_local_precision: ContextVar[Precision] = ContextVar("packmul.precision")


def set_precision(mode: str) -> None:
    """Makes "fast" or "exact" the mode of every thread, outside `precision` blocks."""
    global _default_precision
    _default_precision = _parse_precision(mode)


@contextmanager
def precision(mode: str) -> Iterator[None]:
    """Computes in "fast" or "exact" within the block, in this thread or asyncio task only."""
    token = _local_precision.set(_parse_precision(mode))
    try:
        yield
    finally:
        _local_precision.reset(token)


def current_precision() -> Precision:
    chosen = _local_precision.get(_default_precision)
    return Precision.fast if chosen is None else chosen


def exact_unless_chosen() -> AbstractContextManager[None]:
    """For classes that stand in for another library's, and so must give its numbers."""
    return precision("exact") if _local_precision.get(_default_precision) is None else nullcontext()


def _parse_precision(mode: str) -> Precision:
    if not isinstance(mode, str) or mode not in Precision.__members__:
        raise Error(f"precision: the mode is 'fast' or 'exact', not {mode!r}.")
    return Precision[mode]
