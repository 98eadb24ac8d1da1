"""Errors that quote the names in a user's model."""

from collections.abc import Iterator
from contextlib import contextmanager

from packmul._base.text import printable_name
from packmul._native import Error


@contextmanager
def printable_errors() -> Iterator[None]:
    """A traceback would print their control codes as they are. It also works as a decorator."""
    try:
        yield
    except Error as error:
        error.args = (printable_name(str(error)),)
        raise
