"""transformers reads text files only as bare UTF-8, and Windows editors save them otherwise."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_TEXT_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt")


@contextmanager
def in_utf8(source: str, subfolder: str | None = None) -> Iterator[str]:
    """The source, or a folder of links to its files in which the text ones are bare UTF-8."""
    folder = Path(source, subfolder or "")
    files = [path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()]
    foreign = {path: encoding for path in files if (encoding := _encoding(path)) != "utf-8"}
    if not foreign:
        yield source
        return
    with TemporaryDirectory() as root:
        mirror = Path(root, subfolder or "")
        mirror.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if path in foreign:
                (mirror / path.name).write_text(path.read_text(foreign[path]), "utf-8")
            else:
                (mirror / path.name).symlink_to(path.resolve())
        try:
            yield root
        except Exception as error:
            if root not in str(error):
                raise
            raise OSError(str(error).replace(root, os.fspath(source))) from error


def _encoding(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return json.detect_encoding(file.read(4))
    except OSError:  # transformers says so, if it needs the file
        return "utf-8"
