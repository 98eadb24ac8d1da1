"""The result of a comparison, as a table and as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from packmul._base.text import printable_name, table_lines

Shape = tuple[int, ...]
_JSON_VERSION = 1
_WIDEST_NAME = 72


@dataclass
class Difference:
    """One tensor on both sides. The sums cover the places where both values are finite."""

    name: str
    shape: Shape
    format_a: str
    format_b: str
    squared_difference: float = 0.0
    squared_reference: float = 0.0
    max_difference: float = 0.0
    non_finite_a: int = 0
    non_finite_b: int = 0
    non_finite_differ: bool = False

    @property
    def error(self) -> float:
        """NaN if the sides disagree on NaN or Inf; Inf if they differ and A is all zero."""
        if self.non_finite_differ:
            return math.nan
        return _relative(self.squared_difference, self.squared_reference)

    @property
    def note(self) -> str | None:
        if self.non_finite_a or self.non_finite_b:
            return f"NaN or Inf: {self.non_finite_a} in A, {self.non_finite_b} in B"
        return "all zero in A" if self.squared_reference == 0 < self.squared_difference else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": self.shape,
            "format_a": self.format_a,
            "format_b": self.format_b,
            "error": _finite(self.error),
            "max_difference": _finite(self.max_difference),
            "note": self.note,
        }


@dataclass
class Comparison:
    a: str
    b: str
    tensors: list[Difference] = field(default_factory=list)
    """Worst first."""
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different_shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)

    @property
    def error(self) -> float:
        """Of all the compared values as one vector."""
        if not self.tensors or any(tensor.non_finite_differ for tensor in self.tensors):
            return math.nan
        return _relative(
            sum(tensor.squared_difference for tensor in self.tensors),
            sum(tensor.squared_reference for tensor in self.tensors),
        )

    @property
    def unmatched(self) -> int:
        return len(self.only_in_a) + len(self.only_in_b) + len(self.different_shapes)

    def to_dict(self, top: int | None = None) -> dict[str, Any]:
        return {
            "version": _JSON_VERSION,
            "a": self.a,
            "b": self.b,
            "error": _finite(self.error),
            "compared": len(self.tensors),
            "tensors": [tensor.to_dict() for tensor in self.tensors[:top]],
            "only_in_a": self.only_in_a,
            "only_in_b": self.only_in_b,
            "different_shapes": [
                {"name": name, "shape_a": a, "shape_b": b}
                for name, (a, b) in self.different_shapes.items()
            ],
        }

    def lines(self, top: int | None = None) -> Iterator[str]:
        yield f"A: {printable_name(self.a)}"
        yield f"B: {printable_name(self.b)}"
        if listed := self.tensors[:top]:
            yield ""
            yield from _table(listed)
        shapes = [
            f"{name}: {list(a)} in A, {list(b)} in B"
            for name, (a, b) in self.different_shapes.items()
        ]
        lists = {"Only in A": self.only_in_a, "Only in B": self.only_in_b, "Shapes differ": shapes}
        for heading, entries in lists.items():
            if entries:
                yield ""
                yield f"{heading} ({len(entries)}):"
                yield from (f"  {printable_name(entry)}" for entry in entries)
        yield ""
        yield self.summary()

    def summary(self) -> str:
        equal = sum(tensor.error == 0 for tensor in self.tensors)
        counts = f"Tensors compared: {len(self.tensors)}, of them equal: {equal}."
        if not self.tensors:
            return counts
        worst = self.tensors[0].error
        return f"{counts} Error: {percent(self.error)} in all, {percent(worst)} at worst."


def percent(error: float) -> str:
    if not math.isfinite(error):
        return "NaN" if math.isnan(error) else "Inf"
    return f"{100 * error:.0f}%" if 1 <= error < 1e4 else f"{100 * error:.3g}%"


def _table(tensors: list[Difference]) -> Iterator[str]:
    rows = [("error", "max |B-A|", "tensor", "A", "B", "shape", "")]
    for tensor in tensors:
        numbers = percent(tensor.error), f"{tensor.max_difference:.3g}"
        formats = tensor.format_a, tensor.format_b
        shape = " x ".join(map(str, tensor.shape))
        rows.append((*numbers, printable_name(tensor.name), *formats, shape, tensor.note or ""))
    return table_lines(rows, ">><<<<<", _WIDEST_NAME)


def _relative(squared_difference: float, squared_reference: float) -> float:
    if squared_difference == 0:
        return 0.0
    return math.sqrt(squared_difference / squared_reference) if squared_reference else math.inf


def _finite(number: float) -> float | None:
    """JSON has no NaN and no Inf."""
    return number if math.isfinite(number) else None
