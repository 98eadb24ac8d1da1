"""A safetensors file's tensors, read when they are asked for."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from math import prod

import torch
from torch import Tensor

from packmul._base.errors import prefixed
from packmul._base.text import cause_of
from packmul._native import Error
from packmul.checkpoints.header import TensorInfo
from packmul.checkpoints.reading import Checkpoint
from packmul.checkpoints.safetensors.flat import assemble
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.table import TYPES, Entry
from packmul.tensor import PackedTensor


class SafetensorsCheckpoint(Checkpoint):
    """An open file, or all of a model's shards. Tied names give one tensor."""

    _header: SafetensorsHeader  # type: ignore[assignment]

    def __init__(self, header: SafetensorsHeader, dtype: torch.dtype | None = None) -> None:
        self._header = header
        self.dtype = dtype
        self._tensors, self._parts = _Shared(), _Shared()
        for name, stored in header.stored.items():
            self._tensors.users[id(stored)].add(name)
            for key in stored.keys.values():
                self._parts.users[key].add(id(stored))
        self._last_matrix: tuple[str, Tensor] | None = None
        self._is_closed = False

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors.get(id(self._header.stored[name]), name, partial(self._make, name))

    def close(self) -> None:
        self._header.close()
        self._is_closed = True
        self._tensors.held.clear()
        self._parts.held.clear()
        self._last_matrix = None

    def _make(self, name: str) -> Tensor:
        stored = self._header.stored[name]
        parts = {
            part: self._parts.get(key, id(stored), partial(self._read_part, name, key))
            for part, key in stored.keys.items()
        }
        with prefixed(f"{self._header.first_entry(name).path}: "):
            tensor = assemble(name, stored, parts)
        if self.dtype is not None and isinstance(tensor, PackedTensor):
            return tensor.to(self.dtype)
        return tensor

    def _read_part(self, name: str, key: str) -> Tensor:
        self._readable(name)
        return read_whole(self._header.entries[key])

    def _rows(self, info: TensorInfo, start: int, stop: int) -> Tensor:
        if not self._header.is_packed(info.name):
            return read_rows(self._header.first_entry(info.name), start, stop)
        # A weight may be stored transposed, so its rows come from the whole.
        if self._last_matrix is None or self._last_matrix[0] != info.name:
            self._last_matrix = info.name, as_matrix(self._make(info.name))
        return self._last_matrix[1][start:stop]

    def _stored_bytes(self, name: str) -> int:
        return self._header.first_entry(name).nbytes

    def _fill(self, name: str, tensor: Tensor, offset: int) -> Tensor:
        self._readable(name)
        self._header.first_entry(name).read_into(tensor.numpy().data, offset)
        return tensor

    def _readable(self, name: str) -> TensorInfo:
        if self._is_closed:
            raise self._error(name, "was asked for after the file was closed.")
        return self.info(name)


def read_rows(entry: Entry, start: int, stop: int) -> Tensor:
    """Some rows of a stored tensor, with its leading dimensions merged, as a matrix."""
    dtype_name, bits = TYPES[entry.kind]
    dtype, size = getattr(torch, dtype_name), (entry.shape or (1,))[-1] * bits // 8
    rows = torch.empty(stop - start, size // dtype.itemsize, dtype=dtype, device="cpu")
    if rows.numel():
        entry.read_into(rows.view(torch.uint8).numpy().data, start * size)
    return rows


def read_whole(entry: Entry) -> Tensor:
    *leading, columns = entry.shape or (1,)
    if columns * TYPES[entry.kind][1] % 8:
        raise Error(f"{entry.where} has rows of {columns} values, which are not whole bytes")
    try:
        rows = read_rows(entry, 0, prod(leading))
        return rows.view((*leading, rows.shape[1]) if entry.shape else ())
    except (RuntimeError, TypeError) as error:  # no memory, or no values in sizes that overflow
        raise Error(f"{entry.where} cannot be read: {cause_of(error)}") from error


def as_matrix(weight: Tensor) -> Tensor:
    return weight.reshape(prod(weight.shape[:-1]), weight.shape[-1] if weight.ndim else 1)


class _Shared:
    """Holds what several users share, from when the first asks for it until the last has."""

    def __init__(self) -> None:
        self.users: dict[Hashable, set[Hashable]] = defaultdict(set)
        self.held: dict[Hashable, tuple[Tensor, set[Hashable]]] = {}

    def get(self, key: Hashable, user: Hashable, read: Callable[[], Tensor]) -> Tensor:
        tensor, waiting = self.held.pop(key) if key in self.held else (read(), self.users[key])
        if waiting := waiting - {user}:
            self.held[key] = tensor, waiting
        return tensor
