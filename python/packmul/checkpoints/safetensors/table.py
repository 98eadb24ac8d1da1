"""A safetensors file's table of tensors. Nothing here imports PyTorch.

The safetensors package does not say which tensor is damaged, cannot read a part of one without
mapping the file, and does not notice when the file is overwritten.
"""

import json
import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._native import Error, InputFile

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOATS = ("F16", "BF16", "F32")
HEADER_LIMIT = 100_000_000  # The format's own.
_MOST_DIMENSIONS = 64

#: For each of the format's types, PyTorch's name and the bits of a value.
TYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
}
#: By the text of PyTorch's dtype.
KINDS = {f"torch.{name}": kind for kind, (name, _) in TYPES.items()}


@dataclass(frozen=True)
class Entry:
    """A tensor as the file lists it."""

    path: Path
    key: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    file: InputFile = field(compare=False, repr=False)

    @property
    def where(self) -> str:
        return f"{self.path}: tensor {self.key!r}"

    def read_into(self, memory: memoryview, start: int = 0) -> None:
        if memory.nbytes and not self.file.read(self.offset + start, memory.cast("B")):
            raise Error(f"{self.where} cannot be read: the file was cut off after it was opened")

    def read_bytes(self) -> Bytes:
        """With the bytes of each value along the last dimension."""
        memory = np.empty(self.nbytes, np.uint8)
        self.read_into(memory.data)
        return memory.reshape(*self.shape[:-1], -1)

    def read_indices(self) -> NDArray[np.int64]:
        return self.read_bytes().view("<i4" if self.kind == "I32" else "<i8").astype(np.int64)

    def read_floats(self) -> Floats:
        """Finite values. Single bytes are E8M0: powers of two."""
        raw = self.read_bytes()
        if self.kind == "BF16":
            values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        elif self.kind in FLOATS:
            values = raw.view("<f2" if self.kind == "F16" else "<f4").astype(np.float32, copy=False)
        else:
            values = np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(np.float32)[raw]
        if not np.isfinite(values).all():
            raise Error(f"{self.where} holds NaN or Inf")
        return values.reshape(self.shape)


@dataclass(frozen=True)
class Table:
    path: Path
    nbytes: int
    metadata: dict[str, str]
    entries: list[Entry]
    #: Open until it is closed, or the table and its entries are gone.
    file: InputFile


def read_table(path: Path) -> Table:
    file = InputFile(os.fsencode(path))
    file_size, start = file.size(), _read(file, 0, 80)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or not 2 <= length <= HEADER_LIMIT:
        raise Error(f"{path}: {_describe_foreign(start)}")
    if 8 + length > file_size:
        raise Error(f"{path}: cut off in its header: {file_size} of {8 + length} bytes")
    try:
        header = json.loads(_read(file, 8, length))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: the safetensors header is not valid JSON: {error}") from None
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(type(it) is str for it in metadata.values()):
        raise Error(f"{path}: the metadata does not map names to strings")
    entries = [_entry(path, key, fields, 8 + length, file) for key, fields in header.items()]
    _check_places(sorted(entries, key=lambda it: (it.offset, it.nbytes)), file_size)
    if extra := file_size - 8 - length - sum(it.nbytes for it in entries):
        raise Error(f"{path}: {extra} of its bytes belong to no tensor. Download it again.")
    return Table(path, file_size, metadata, entries, file)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Puts layer 2 before layer 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]


def _read(file: InputFile, offset: int, most: int) -> bytes:
    data = bytearray(min(most, file.size() - offset))
    if not file.read(offset, memoryview(data)):
        file.require_unchanged()
    return bytes(data)


def _describe_foreign(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; fetch it with `git lfs pull`"
    if start.lstrip().startswith(b"<"):
        return "a web page, not a model; download it again from the file's own link"
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "a PyTorch pickle; save it as safetensors first"
    return "neither a safetensors nor a GGUF file" if start else "the file is empty"


def _entry(path: Path, key: str, fields: Any, data_start: int, file: InputFile) -> Entry:
    where = f"{path}: tensor {key!r}"
    try:
        kind, shape = str(fields["dtype"]), (*fields["shape"],)
        begin, end = fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise Error(f"{where} lacks a dtype, a shape or two offsets") from None
    if not are_sizes((*shape, begin, end)):
        raise Error(f"{where} has a size or offset that is negative, too large or not whole")
    if kind not in TYPES:
        raise Error(f"{where} has the unknown type {kind!r}")
    nbytes = prod(shape) * TYPES[kind][1] // 8
    if end - begin != nbytes:
        raise Error(f"{where} takes {end - begin} bytes, but {kind} {list(shape)} needs {nbytes}")
    return Entry(path, key, kind, shape, data_start + begin, nbytes, file)


def are_sizes(numbers: object) -> bool:
    if not isinstance(numbers, list | tuple) or len(numbers) > _MOST_DIMENSIONS:
        return False
    return all(type(number) is int and 0 <= number < 2**63 for number in numbers)


def _check_places(entries: list[Entry], file_size: int) -> None:
    for entry in entries:
        if entry.offset + entry.nbytes > file_size:
            expected = max(it.offset + it.nbytes for it in entries)
            raise Error(
                f"{entry.where} is cut off: expected {expected} bytes in the file, found "
                f"{file_size}. Download it again."
            )
    for first, second in pairwise(entries):
        if second.offset < first.offset + first.nbytes:
            raise Error(f"{second.where} overlaps tensor {first.key!r}")
