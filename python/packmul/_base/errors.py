"""Blocks that reword the errors that pass through them."""

from collections.abc import Iterator
from contextlib import contextmanager

from packmul._base.text import printable_name
from packmul._native import Error


@contextmanager
def prefixed(start: str) -> Iterator[None]:
    """Says where an error arose. It keeps its traceback, and drops the "load:" of a pickle's."""
    try:
        yield
    except Error as error:
        error.args = (start + str(error).removeprefix("load: "),)
        raise


@contextmanager
def printable_errors() -> Iterator[None]:
    """A traceback would print their control codes as they are. It also works as a decorator."""
    try:
        yield
    except Error as error:
        error.args = (printable_name(str(error)),)
        raise
