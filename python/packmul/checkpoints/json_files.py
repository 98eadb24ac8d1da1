"""JSON files, with errors that name them."""

import json
from pathlib import Path
from typing import Any

from packmul._native import Error


def read_json(path: Path, *, for_transformers: bool = False) -> dict[str, Any]:
    """transformers reads only plain UTF-8, and takes some files that it cannot read for absent."""
    try:
        text = path.read_text("utf-8") if for_transformers else path.read_bytes()
        return parse_json(text, str(path))
    except UnicodeError as error:
        raise Error(f"{path}: not valid JSON: {error}") from None
    except OSError as error:
        raise Error(f"cannot read {str(path)!r}: {error.strerror}.") from error


def parse_json(text: bytes | str, where: str) -> dict[str, Any]:
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{where}: not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise Error(f"{where}: not a JSON object")
    return contents
