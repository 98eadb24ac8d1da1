"""Writes a state dict to a safetensors file.

The safetensors package writes under a hidden name of its own, which a killed process leaves behind.
"""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch import Tensor

from packmul._native import Digest, Error, OutputFile
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.safetensors.flat import flatten
from packmul.checkpoints.safetensors.table import HEADER_LIMIT, KINDS
from packmul.checkpoints.writing import bytes_of, metadata_items, pieces, writing


def write_safetensors(
    state_dict: Mapping[str, Tensor], path: Path, metadata: Mapping[str, Any]
) -> None:
    with writing(path):
        texts, tensors = _as_text(metadata), flatten(state_dict)
    # Otherwise it is an ordinary file, whose metadata other loaders judge.
    if layout.JSON_KEYS in texts or any(map(layout.is_reserved, tensors)):
        texts[layout.VERSION_KEY] = str(layout.VERSION)
    pending = PendingFile(tensors, path, texts)
    with closing(pending.file) as file:
        pending.finish()
        file.put_in_place()


class PendingFile:
    """Plain tensors on the disk, in a file that has no name until it is put in place.

    Shards that share a `digest` get the same id, so all are written before any is finished.
    Of a `file` that is closed before it is in place, nothing is left.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        path: Path,
        metadata: Mapping[str, str],
        digest: Digest | None = None,
    ) -> None:
        self._metadata, self._digest = dict(metadata), digest
        with writing(path):
            self._table = _table(tensors)
            header = self._header()
        self.file, self._size = OutputFile(os.fsencode(path)), len(header)
        with ExitStack() as on_error:
            on_error.callback(self.file.close)
            if digest is not None:
                digest.add(header)
            for name in self._table:
                with writing(path):
                    data = bytes_of(tensors[name]).numpy()
                for start, stop in pieces(data.size, "i8"):
                    self.file.write(self._size + start, data[start:stop])
                    if digest is not None:
                        digest.add(data[start:stop])
                self._size += data.size
            on_error.pop_all()

    def finish(self) -> None:
        self.file.write(0, self._header())
        self.file.finish(self._size)

    def _header(self) -> bytes:
        if self._digest is not None:
            self._metadata[layout.SAVE_ID] = self._digest.text()
        header = ({"__metadata__": self._metadata} if self._metadata else {}) | self._table
        try:
            text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        except UnicodeEncodeError as error:
            raise Error(f"a name is not valid Unicode: {error.reason}.") from None
        text += b" " * (-len(text) % 8)
        if len(text) > HEADER_LIMIT:
            raise Error(f"its header has {len(text)} bytes; the limit is {HEADER_LIMIT}.")
        return len(text).to_bytes(8, "little") + text


def _table(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The widest types come first, which aligns every tensor for readers that map the file."""
    table, offset = {}, 0
    for name in sorted(tensors, key=lambda it: (-tensors[it].element_size(), it)):
        tensor = tensors[name]
        if (kind := KINDS.get(str(tensor.dtype))) is None:
            raise Error(f"tensor {name!r} is {tensor.dtype}, which safetensors lacks.")
        shape = list(tensor.shape)
        if kind == "F4":  # PyTorch counts pairs
            shape[-1:] = [2 * shape[-1] if shape else 2]
        end = offset + tensor.nbytes
        table[name], offset = {"dtype": kind, "shape": shape, "data_offsets": [offset, end]}, end
    return table


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    texts, encoded = {}, []
    for key, value in metadata_items(metadata):
        if key in (layout.VERSION_KEY, layout.JSON_KEYS, layout.SAVE_ID):
            continue
        # A string from a GGUF may hold bytes that are not UTF-8, which only JSON can escape.
        if isinstance(value, str) and value.encode(errors="ignore").decode() == value:
            texts[key] = value
            continue
        try:
            texts[key] = json.dumps(value, default=_as_list)
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"key {key!r}: {error}.") from None
        encoded.append(key)
    return texts | ({layout.JSON_KEYS: json.dumps(encoded)} if encoded else {})


def _as_list(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"metadata holds what JSON can, not {type(value).__name__}")
