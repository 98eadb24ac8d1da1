"""Moments that higher layers wait for, as lists of what to do then."""

from collections.abc import Callable

Event = list[Callable[[], object]]
FIRST_PACKED_TENSOR: Event = []
FIRST_PREPARED_LAYER: Event = []


def announce(event: Event) -> None:
    while event:
        event.pop()()
