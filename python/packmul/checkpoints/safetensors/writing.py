"""Writes a state dict to a safetensors file."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from packmul._native import Error
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.safetensors.flat import flatten
from packmul.checkpoints.safetensors.library import import_safetensors


def write_safetensors(
    state_dict: Mapping[str, Tensor], path: Path, metadata: Mapping[str, Any]
) -> None:
    library, texts = import_safetensors(), _as_text(metadata)
    try:
        with _replacing(path) as temporary:
            tensors = flatten(state_dict)
            # Otherwise it is an ordinary file, whose metadata other loaders judge.
            if layout.JSON_KEYS in texts or any(map(layout.is_reserved, tensors)):
                texts[layout.VERSION_KEY] = str(layout.VERSION)
            library.torch.save_file(tensors, temporary, texts or None)
    except OSError as error:
        raise Error(f"{error.strerror or error}.") from error
    except (library.SafetensorError, ValueError) as error:
        raise Error(str(error)) from error


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise Error(f"the metadata must be a mapping, not {type(metadata).__name__}.")
    texts, encoded = {}, []
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise Error(f"a key must be a string, not {key!r}.")
        if key in (layout.VERSION_KEY, layout.JSON_KEYS):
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


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file that takes the path's place, with its permissions, if the block ends without error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise Error("it is not a regular file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise Error("it is read-only.")
    with tempfile.TemporaryDirectory(prefix=".packmul-", dir=target.parent) as folder:
        temporary, usual = Path(folder, "partial"), Path(folder, "usual")
        usual.touch()  # shows the permissions of a new file; the library makes its own private
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else usual, temporary)
        os.replace(temporary, target)
