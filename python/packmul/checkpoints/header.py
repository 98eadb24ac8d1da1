"""What a GGUF file says of itself. Nothing here imports PyTorch."""

import os
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from packmul import _native
from packmul.checkpoints.metadata import decode


@dataclass(frozen=True)
class TensorInfo:
    name: str
    #: ggml's name in lower case, such as "q4_k", "f32" or "i32".
    format: str
    shape: tuple[int, ...]
    #: What the file lists. It differs from `shape` where `comfy.gguf.orig_shape` gives that.
    stored_shape: tuple[int, ...]
    nbytes: int
    #: The tensor under whose name these bytes are stored, if that is another.
    tied_to: str | None = None

    @property
    def numel(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Part:
    """One file: the only one, or one of a split model's."""

    path: Path
    nbytes: int
    #: GGUF's. It and the alignment are None for safetensors.
    version: int | None
    byte_order: str
    alignment: int | None


class GGUFHeader:
    def __init__(self, reader: _native.GGUFReader) -> None:
        self._reader = reader
        self.parts = tuple(
            Part(Path(os.fsdecode(path)), nbytes, version, byte_order, alignment)
            for path, nbytes, version, byte_order, alignment in reader.parts()
        )
        keys: list[str] = reader.keys()
        self.rotation_key = next((it for it in keys if it.startswith("prism.hadamard.")), None)
        self.tensors = {
            name: TensorInfo(name, format, tuple(shape), tuple(stored_shape or shape), nbytes)
            for (name, format, shape, stored_shape), nbytes in reader.tensors()
        }

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "GGUFHeader":
        """Opens the file and any other parts, checks them, and closes them again."""
        reader = _native.GGUFReader(os.fsencode(path))
        reader.close()
        return GGUFHeader(reader)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Made on first use, since a vocabulary takes tens of megabytes as Python objects."""
        return {key: decode(type_id, value) for key, type_id, value in self._reader.metadata()}
