"""Gives back the memory that glibc keeps in the holes between live allocations."""

import ctypes
import sys

_BYTES_BETWEEN_TRIMS = 32 << 20


class HeapTrimmer:
    """For a loop that frees large tensors and keeps small ones."""

    def __init__(self) -> None:
        self._freed_bytes = 0

    def count(self, size: int) -> None:
        """Of a tensor that is about to be freed."""
        if self._freed_bytes >= _BYTES_BETWEEN_TRIMS:
            self.trim()
        self._freed_bytes += size

    def trim(self) -> None:
        self._freed_bytes = 0
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
