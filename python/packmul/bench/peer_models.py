"""Keeps the models that peers have converted, so that the next run need not convert them."""

import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor


def kept(folder: Path, name: str, sources: Iterable[Tensor], write: Callable[[Path], None]) -> Path:
    """A folder that `write` has filled, now or in an earlier run with the same `sources`."""
    checksum = 0
    for tensor in sources:
        checksum = zlib.crc32(str(tensor.shape).encode(), checksum)
        checksum = zlib.crc32(tensor.detach().contiguous().numpy().data, checksum)
    path = folder / f"{name}-{checksum:08x}"
    if not path.is_dir():
        # An interrupted conversion must not pass for a finished one.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (partial := Path(scratch, "model")).mkdir()
            write(partial)
            partial.rename(path)
    return path
