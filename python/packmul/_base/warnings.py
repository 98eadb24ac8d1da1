"""The kinds of warning, and the line that one should point to."""

import sys
import warnings
from types import FrameType
from typing import NamedTuple
from weakref import WeakValueDictionary

_latest_growth: WeakValueDictionary[tuple[str, int], object] = WeakValueDictionary()


class FallbackWarning(UserWarning):
    """An operator ran on a packed tensor's dequantized values."""

    __module__ = "packmul"


class DeltaWarning(UserWarning):
    """A change to a packed tensor takes as much memory as a dense one, or is not kept whole."""

    __module__ = "packmul"


class Call(NamedTuple):
    file: str
    line: int
    package: str
    level: int  # as a `stacklevel` in the function that asked


def user_call(*libraries: str) -> Call:
    """The innermost call from outside packmul, PyTorch and these libraries."""
    skipped = {"packmul", "torch", *libraries}
    frame, level = sys._getframe(1), 1
    while frame.f_back and _package(frame) in skipped:
        frame, level = frame.f_back, level + 1
    return Call(frame.f_code.co_filename, frame.f_lineno, _package(frame), level)


def is_loading_state_dict() -> bool:
    """Whether the innermost call from outside packmul and PyTorch is to `load_state_dict`."""
    frame = sys._getframe(1)
    while frame.f_back and _package(frame) in ("packmul", "torch"):
        if frame.f_code.co_name == "_load_from_state_dict":
            return True
        frame = frame.f_back
    return False


def warn_of_growth(message: str, memory: object) -> None:
    """Once for a call that changes many weights. Its line warns again when `memory` is gone."""
    file, line, _, level = user_call("peft", "diffusers", "transformers")
    if (file, line) not in _latest_growth:
        warnings.warn(message, DeltaWarning, stacklevel=level)
    _latest_growth[file, line] = memory


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
