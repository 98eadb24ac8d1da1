"""What a `method` name means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from packmul import Error, format_info
from packmul.quantizers.grids import has_grids


@dataclass(frozen=True)
class Method:
    """Every method rounds by importance; these are the steps that it adds."""

    name: str
    scaling: Literal["awq", "smoothquant"] | None = None
    feeds_back: bool = False

    @staticmethod
    def named(name: str | None) -> Method:
        wanted = "importance" if name is None else str(name).lower()
        for method in _METHODS:
            if sorted(method.name.split("+")) == sorted(wanted.split("+")):
                return method
        choices = ", ".join(method.name for method in _METHODS)
        raise Error(f"there is no calibration method {name!r}; choose from {choices}")

    @property
    def clips(self) -> bool:
        # Error feedback would aim at the clipped values, and never make up for the clipping.
        return self.scaling == "awq" and not self.feeds_back

    def needs_hessian(self, format: str) -> bool:
        if self.scaling == "awq":
            return is_rounded(format)
        return self.feeds_back and takes_feedback(format)


_METHODS = (
    Method("importance"),
    Method("gptq", feeds_back=True),
    Method("awq", "awq"),
    Method("awq+gptq", "awq", feeds_back=True),
    Method("smoothquant", "smoothquant"),
)


def is_rounded(format: str) -> bool:
    """Whether it is a dense format of codes, whose error a scale can move between channels."""
    info = format_info(format)
    return info.bits < 16 and not info.is_sparse


def takes_feedback(format: str) -> bool:
    return has_grids(format_info(format))


def takes_clipping(format: str) -> bool:
    """Where rows share a scale, clipping one of them would not make its steps finer."""
    return takes_feedback(format) and format_info(format).scaling not in ("tensor", "block")
