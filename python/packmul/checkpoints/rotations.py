"""GGUF weights that have a rotation folded in, which their inputs must undergo too."""

from collections.abc import Mapping
from typing import Any

from packmul._native import Error
from packmul.checkpoints.header import TensorInfo

_PREFIX = "prism.hadamard."


def refuse_rotated(info: TensorInfo, metadata: Mapping[str, Any], path: object) -> None:
    """Every matrix counts, since each version of these keys may list them in another way."""
    key = next((key for key in metadata if key.startswith(_PREFIX)), None)
    if key is not None and len(info.shape) > 1:
        raise Error(
            f"cannot read {str(path)!r}: its key {key!r} says that weights such as {info.name!r} "
            "need a Hadamard transform of their inputs, which packmul does not apply. "
            "read_rows gives the rotated values."
        )
