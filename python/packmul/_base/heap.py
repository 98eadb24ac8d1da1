"""Gives back the memory that glibc keeps in the holes between live allocations."""

import ctypes
import sys


class HeapTrimmer:
    """For a loop that frees large tensors and keeps small ones."""

    def __init__(self, bytes_between_trims: int) -> None:
        self._most_bytes, self._freed_bytes = bytes_between_trims, 0

    def count(self, size: int) -> None:
        """Of a tensor that is about to be freed."""
        if self._freed_bytes >= self._most_bytes:
            self.trim()
        self._freed_bytes += size

    def trim(self) -> None:
        self._freed_bytes = 0
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
