"""What a safetensors file, or a model's shards, hold. Nothing here imports PyTorch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packmul._base.errors import prefixed
from packmul._base.formats import format_info
from packmul._native import Error
from packmul.checkpoints.header import Part, TensorInfo
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.safetensors.table import Entry, Table, are_sizes, natural_order, read_table
from packmul.checkpoints.shards import set_name


class SafetensorsHeader:
    """Reads the files' tables and the weights' descriptions, and holds the files open."""

    def __init__(self, paths: Sequence[Path]) -> None:
        tables = [read_table(path) for path in paths]
        _check_same_save(tables)
        self._files = [it.file for it in tables]
        self.parts = tuple(Part(it.path, it.nbytes, None, "little", None) for it in tables)
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        for table in tables:
            with prefixed(f"{table.path}: "):
                self.metadata |= _metadata(table)
            for entry in table.entries:
                if (other := self.entries.setdefault(entry.key, entry)) is not entry:
                    raise Error(f"{entry.where} is also in {other.path.name}")
        with prefixed(f"{paths[0]}: "):
            self.stored = layout.find_tensors(self.entries, self._description)
            names = sorted(self.stored, key=natural_order)
            self.tensors = {name: self._info(name) for name in names}

    def close(self) -> None:
        for file in self._files:
            file.close()

    def is_packed(self, name: str) -> bool:
        return self.stored[name].header is not None

    def value_bytes(self) -> dict[str, float]:
        """The bytes that a value takes in each packed weight."""
        packed = (it for it in self.tensors.values() if self.is_packed(it.name))
        return {info.name: info.nbytes / max(1, info.numel) for info in packed}

    def first_entry(self, name: str) -> Entry:
        """A plain tensor's values, or a packed weight's blocks."""
        return self.entries[next(iter(self.stored[name].keys.values()))]

    def _description(self, key: str) -> bytes:
        entry = self.entries[key]
        if entry.nbytes > layout.LONGEST_DESCRIPTION:
            raise Error(f"its description is longer than {layout.LONGEST_DESCRIPTION} bytes")
        return entry.read_bytes().tobytes() if entry.nbytes else b""

    def _info(self, name: str) -> TensorInfo:
        stored, entry = self.stored[name], self.first_entry(name)
        owner = entry.key if entry.key != name and entry.key in self.stored else None
        if stored.header is None:
            format, shape = entry.kind.lower(), entry.shape
        else:
            format, shape = _format_and_shape(name, stored.header)
        nbytes = sum(self.entries[key].nbytes for key in stored.keys.values())
        return TensorInfo(name, format, shape, shape, nbytes, owner)


def has_descriptions(path: str | os.PathLike[str]) -> bool:
    """Whether it holds packed or tied tensors, which other loaders would not put together."""
    return any(layout.is_reserved(entry.key) for entry in read_table(Path(path)).entries)


def _check_same_save(tables: Sequence[Table]) -> None:
    """Of shards that are numbered as one set. An index may list further files beside them."""
    firsts: dict[str, Table] = {}
    for table in tables:
        first = firsts.setdefault(set_name(table.path.name) or table.path.name, table)
        if table.metadata.get(layout.SAVE_ID) != first.metadata.get(layout.SAVE_ID):
            raise Error(
                f"{table.path}: it comes from another save than {first.path.name!r}. Copy or "
                "download all the shards again."
            )


def _metadata(table: Table) -> dict[str, Any]:
    metadata: dict[str, Any] = dict(table.metadata)
    layout.check_version(metadata.pop(layout.VERSION_KEY, layout.VERSION))
    metadata.pop(layout.SAVE_ID, None)
    try:
        for key in json.loads(metadata.pop(layout.JSON_KEYS, "[]")):
            metadata[key] = json.loads(metadata[key])
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise Error(f"its metadata is damaged ({type(error).__name__}: {error})") from None
    return metadata


def _format_and_shape(name: str, header: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    """The rest of the header is checked when the weight is read."""
    with prefixed(f"tensor {name!r}: "):
        geometry = header.get("geometry")
        if not isinstance(geometry, list) or not geometry or not are_sizes(geometry[0]):
            raise Error("its description has no valid shape")
        return format_info(header.get("format", "")).name, tuple(geometry[0])
