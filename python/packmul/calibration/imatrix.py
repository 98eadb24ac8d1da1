"""llama.cpp's importance-matrix files."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from packmul import Error
from packmul.checkpoints import Checkpoint, save
from packmul.checkpoints.source import PathLike, checked_path, starts_as_gguf

_SUMS = ".in_sum2"
_COUNTS = ".counts"


def load_importance(path: PathLike) -> dict[str, Tensor]:
    """Reads an importance matrix, in GGUF or in the older .dat form.

    Returns:
        For each weight's name the mean square of each input channel: [K], or [E, K] for experts.
        A .dat file does not say how many experts there are, and gives theirs as [E * K].
    """
    file = checked_path("load_importance", path)
    if not file.is_file():
        raise Error(f"{file}: there is no such importance matrix")
    importance = _read_gguf(file) if starts_as_gguf(file) else _read_dat(file)
    if not importance:
        raise Error(f"{file}: the importance matrix is empty")
    for name, values in importance.items():
        _check(f"{file}: the importance of {name!r}", values)
    return importance


def save_importance(
    importance: Mapping[str, Tensor],
    path: PathLike,
    *,
    chunks: int = 1,
    chunk_size: int = 1,
    dataset: str = "",
) -> None:
    """Writes mean squares as a GGUF importance matrix.

    It was measured on `chunks` sequences of `chunk_size` tokens, which gives it its weight when
    llama-imatrix merges it with others.
    """
    target = checked_imatrix_output(checked_path("save_importance", path))
    if not isinstance(importance, Mapping) or not importance:
        raise Error("save_importance needs a mapping from weights' names to tensors")
    if not all(isinstance(count, int) and count > 0 for count in (chunks, chunk_size)):
        raise Error(f"chunks and chunk_size must be positive, not {chunks!r} and {chunk_size!r}")
    tokens, tensors = float(chunks * chunk_size), {}
    for name, values in importance.items():
        _check(f"the importance of {name!r}", values)
        rows = values.detach().float().reshape(-1, values.shape[-1])
        tensors[name + _SUMS] = rows * tokens
        tensors[name + _COUNTS] = rows.new_full((len(rows), 1), tokens)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": chunks,
        "imatrix.chunk_size": chunk_size,
    }
    save(tensors, target, metadata)


def checked_imatrix_output(path: Path) -> Path:
    if path.suffix.lower() in (".dat", ".safetensors"):
        raise Error(f"cannot write {path}: an importance matrix is written as .gguf")
    return path


def _check(what: str, values: object) -> None:
    if not isinstance(values, Tensor) or values.dim() not in (1, 2) or values.numel() == 0:
        raise Error(f"{what} must be a vector, or one for each expert")
    if not (values.isfinite() & (values >= 0)).all():
        raise Error(f"{what} has negative, infinite or NaN values")


def _read_gguf(path: Path) -> dict[str, Tensor]:
    importance = {}
    with Checkpoint(path) as file:
        if file.metadata.get("general.type") != "imatrix":
            raise Error(f"{path}: this GGUF is not an importance matrix")
        for name in (key.removesuffix(_SUMS) for key in file if key.endswith(_SUMS)):
            if name + _COUNTS not in file:
                raise Error(f"{path}: tensor {name + _COUNTS!r} is missing")
            sums, counts = file[name + _SUMS].float(), file[name + _COUNTS].float().reshape(-1, 1)
            if sums.dim() == 0 or sums.shape[:-1].numel() != len(counts):
                raise Error(f"{path}: the sums and counts of {name!r} do not fit each other")
            means = sums.reshape(len(counts), sums.shape[-1]) / counts
            # For an expert that was never used, all channels count the same.
            importance[name] = means.where(counts != 0, 1).squeeze(0)
    return importance


def _read_dat(path: Path) -> dict[str, Tensor]:
    """A count of entries; for each its name, number of calls and the sum of the calls' means."""
    stream = BytesIO(path.read_bytes())

    def take(size: int) -> bytes:
        if len(data := stream.read(size)) != size:
            raise Error(f"{path}: not an importance matrix, or one that is cut short")
        return data

    def integer() -> int:
        return int(struct.unpack("<I", take(4))[0])

    importance = {}
    for _ in range(integer()):
        name, calls = take(integer()).decode(errors="replace"), integer()
        sums = np.frombuffer(take(4 * integer()), "<f4").astype(np.float32)
        importance[name] = torch.from_numpy(sums) / max(calls, 1)
    return importance
