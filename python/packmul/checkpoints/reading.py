"""A GGUF file's tensors, read when they are asked for."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul import _native
from packmul._base.formats import format_info, formats
from packmul._base.tensors import allocate
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import stored_shape
from packmul.blocks import from_blocks
from packmul.checkpoints.header import GGUFHeader, Part, TensorInfo
from packmul.checkpoints.source import PathLike
from packmul.tensor import PackedTensor

#: The types that are read as ordinary tensors.
PLAIN_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f64": torch.float64,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
_READABLE = frozenset({*PLAIN_DTYPES, *formats()})


class Checkpoint(Mapping[str, Tensor]):
    """An open file. Each access reads the tensor anew, into memory that outlives the file."""

    def __init__(self, path: PathLike, dtype: torch.dtype | None = None) -> None:
        self._reader = _native.GGUFReader(os.fsencode(path))
        self._header = GGUFHeader(self._reader)
        self._dtype = dtype or torch.float32
        self.dtype: torch.dtype | None = self._dtype

    @property
    def path(self) -> Path:
        """The file, or the first part."""
        return self.parts[0].path

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._header.parts

    @property
    def metadata(self) -> dict[str, Any]:
        """The file's keys and values. A value keeps its GGUF type in whatever dict it is saved."""
        return self._header.metadata

    def info(self, name: str) -> TensorInfo:
        """A tensor's shape, format and size, without reading it."""
        return self._header.tensors[name]

    def __getitem__(self, name: str) -> Tensor:
        info = self._readable(name)
        # Every matrix counts, since each version of these keys may list them in another way.
        if (key := self._header.rotation_key) is not None and len(info.shape) > 1:
            raise Error(
                f"cannot read {str(self.path)!r}: its key {key!r} says that weights such as "
                f"{info.name!r} need a Hadamard transform of their inputs, which packmul does not "
                "apply. read_rows gives the rotated values."
            )
        if info.format in PLAIN_DTYPES or info.numel == 0:
            return self._read(info, info.shape, 0)
        columns, geometry = _columns_and_geometry(info.shape, info.format)
        weight = self._reader.matrix(name, columns, torch.get_num_threads())
        return PackedTensor._wrap(Storage.of_weight(weight), geometry, self._dtype)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Some rows of the stored shape, with its leading dimensions merged, as a matrix."""
        info = self._readable(name)
        rows = prod(info.stored_shape[:-1])
        if not 0 <= start <= stop <= rows:
            raise self._error(name, f"has {rows} rows, so no rows {start} to {stop}.")
        return self._rows(info, start, stop)

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Whole blocks of any type as uint8, little-endian whatever the file's order."""
        size = self._stored_bytes(name)
        stop = size if stop is None else stop
        if not 0 <= start <= stop <= size:
            raise self._error(name, f"has {size} bytes, so no bytes {start} to {stop}.")
        return self._fill(name, allocate((stop - start,), torch.uint8), start)

    def close(self) -> None:
        """Lets go of the file. Tensors already read, `metadata` and `info` still work."""
        self._reader.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._header.tensors)

    def __len__(self) -> int:
        return len(self._header.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._header.tensors

    # Mapping's own comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {len(self)} tensors)"

    def _stored_bytes(self, name: str) -> int:
        return self.info(name).nbytes

    def _rows(self, info: TensorInfo, start: int, stop: int) -> Tensor:
        *leading, columns = info.stored_shape or (1,)
        offset = start * info.nbytes // max(1, prod(leading))
        return self._read(info, (stop - start, columns), offset)

    def _read(self, info: TensorInfo, shape: tuple[int, ...], offset: int) -> Tensor:
        if info.format in PLAIN_DTYPES:
            return self._fill(info.name, allocate(shape, PLAIN_DTYPES[info.format]), offset)
        block_values, block_bytes = _native.gguf_block(info.format)
        size = prod(shape) // block_values * block_bytes
        blocks = self.read_bytes(info.name, offset, offset + size)
        try:
            return from_blocks(blocks, info.format, shape, self._dtype)
        except Error as error:
            raise self._error(info.name, f"cannot be packed: {error}") from error

    def _fill(self, name: str, tensor: Tensor, offset: int) -> Tensor:
        memory = tensor.view(-1).view(torch.uint8).numpy()
        self._reader.read(name, memory, offset, torch.get_num_threads())
        return tensor

    def _readable(self, name: str) -> TensorInfo:
        info = self.info(name)
        if info.format not in _READABLE:
            raise self._error(
                name, f"has the type {info.format}, which is no format for weights. See read_bytes."
            )
        return info

    def _error(self, name: str, cause: str) -> Error:
        return Error(f"cannot read {str(self.path)!r}: tensor {name!r} {cause}")


@lru_cache  # a model's layers repeat a few shapes, and reading a small tensor takes little longer
def _columns_and_geometry(shape: tuple[int, ...], format: str) -> tuple[int, Geometry]:
    return stored_shape(shape, format_info(format))[1], Geometry.contiguous(shape)
