"""JSON files, which are in UTF-8, as transformers reads them."""

import json
from pathlib import Path
from typing import Any

from packmul._native import Error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_text("utf-8"), str(path))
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
