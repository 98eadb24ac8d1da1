"""Where a benchmark's weights lie: on huge pages, and in more copies than the cache holds."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from packmul import Error

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25
_ASSUMED_CACHE_BYTES = 64 << 20
_CACHE_MULTIPLE = 4
_MOST_COPIES = 2048


@functools.cache
def last_level_cache_bytes() -> int:
    """The size of the largest cache, or a generous guess where the system does not say."""
    files = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size")
    sizes = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
    return max(sizes, default=0) or _ASSUMED_CACHE_BYTES


def copies_beyond_cache(nbytes: int, cache_bytes: int) -> int:
    """How many copies of a weight fill the last-level cache several times, within reason."""
    return min(math.ceil(_CACHE_MULTIPLE * cache_bytes / nbytes), _MOST_COPIES)


def require_room(shape: tuple[int, int], rows: int) -> None:
    """Refuses a case so large that the system would kill the process instead."""
    # A weight or an activation is held in float32 and, for the reference, twice in float64.
    needed = 20 * (math.prod(shape) + rows * sum(shape))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise Error(
            f"{rows} rows on a {shape[0]} x {shape[1]} weight need at least {needed / 1e9:.0f} GB, "
            f"and this machine has {installed / 1e9:.0f} GB"
        )


@contextlib.contextmanager
def filling_huge_pages(address: int, size: int) -> Iterator[None]:
    """Asks for huge pages under memory that the body of the `with` fills."""
    _advise(address, size, _MADV_HUGEPAGE)
    yield
    # Memory that malloc recycled is already on small pages, which advice alone does not change.
    _advise(address, size, _MADV_COLLAPSE)


def huge_page_bytes(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes on huge pages, where the system gives them."""
    whole_pages = math.ceil(size / _HUGE_PAGE) * _HUGE_PAGE
    # Python's default is a shared mapping, which gets no transparent huge pages.
    mapping = mmap.mmap(-1, whole_pages + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, dtype=np.uint8)
    aligned = memory[-memory.ctypes.data % _HUGE_PAGE :]
    _advise(aligned.ctypes.data, whole_pages, _MADV_HUGEPAGE)
    return aligned[:size]


def on_huge_pages(tensor: torch.Tensor, copies: int = 1) -> list[torch.Tensor]:
    """Copies of a dense tensor in the kind of memory that packed weights have."""
    memory = torch.from_numpy(huge_page_bytes(tensor.nbytes * copies)).view(tensor.dtype)
    return list(memory.view(copies, *tensor.shape).copy_(tensor).unbind())


def _advise(address: int, size: int, advice: int) -> None:
    start = address + -address % _HUGE_PAGE
    end = (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and start < end:
        # A refusal is harmless: packmul's own weights then get no huge pages either.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
