"""The result of a comparison, as a table, as JSON and as a plot."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import printable_name, table_lines
from packmul.cli.options import check_writable, write_whole

Shape = tuple[int, ...]
_JSON_VERSION = 1
_WIDEST_NAME = 72

_ENDINGS = (".png", ".svg", ".pdf")
_MOST_KINDS = 40
_LONGEST_LABEL = 60
_MARKERS = "osD^vP<>X"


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
        return f"{counts} Error: {_percent(self.error)} in all, {_percent(worst)} at worst."


def _percent(error: float) -> str:
    if not math.isfinite(error):
        return "NaN" if math.isnan(error) else "Inf"
    return f"{100 * error:.0f}%" if 1 <= error < 1e4 else f"{100 * error:.3g}%"


def _table(tensors: list[Difference]) -> Iterator[str]:
    rows = [("error", "max |B-A|", "tensor", "A", "B", "shape", "")]
    for tensor in tensors:
        numbers = _percent(tensor.error), f"{tensor.max_difference:.3g}"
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


def check_plot(path: Path) -> None:
    """Fails before the work rather than after it."""
    if path.suffix.lower() not in _ENDINGS:
        raise Error(f"the plot {str(path)!r} must end in {', '.join(_ENDINGS)}")
    check_writable(path)
    import_optional("matplotlib", "--plot")


def save_plot(comparison: Comparison, path: Path) -> None:
    picture = io.BytesIO()
    # Names are text, not formulas, whatever the user's own settings say.
    with import_module("matplotlib").rc_context({"text.parse_math": False, "text.usetex": False}):
        _draw(comparison).savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    write_whole(path, picture.getvalue())


def _draw(comparison: Comparison) -> Any:
    """A line for each kind of tensor, and on it a dot for each layer's."""
    kinds: dict[str, list[Difference]] = defaultdict(list)
    for tensor in comparison.tensors:
        if 0 < tensor.error < math.inf:
            kinds[re.sub(r"(?<![^.])\d+(?![^.])", "*", tensor.name)].append(tensor)
    shown = list(kinds)[:_MOST_KINDS]
    size = 10, 2.4 + 0.28 * max(3, len(shown))
    figure = import_module("matplotlib.figure").Figure(figsize=size, layout="constrained")
    axes = figure.subplots()

    dots: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for line, kind in enumerate(shown):
        for tensor in kinds[kind]:
            dots[f"{tensor.format_a} to {tensor.format_b}"].append((tensor.error, line))
    for place, (formats, points) in enumerate(dots.items()):
        marker = _MARKERS[place % len(_MARKERS)]
        axes.scatter(*zip(*points, strict=True), label=formats, marker=marker, alpha=0.6, s=26)
    if dots:
        figure.legend(loc="outside right center", frameon=False)
    _label_errors(axes, [error for points in dots.values() for error, _ in points])
    labels = [kind if len(kinds[kind]) > 1 else kinds[kind][0].name for kind in shown]
    axes.set_yticks(range(len(shown)), [_label(label) for label in labels])
    axes.set_ylim(max(1, len(shown)) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"B: {_label(comparison.b)}\nagainst A: {_label(comparison.a)}")
    footnote = _left_out(comparison, sum(map(len, dots.values())))
    figure.supxlabel(f"{comparison.summary()}{footnote}", fontsize="small")
    return figure


def _label_errors(axes: Any, errors: list[float]) -> None:
    if errors and max(errors) > 100 * min(errors):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter("")
    else:
        axes.set_xlim(0, 1.05 * max(errors, default=1))
    axes.xaxis.set_major_formatter(lambda error, _: _percent(error))
    axes.set_xlabel("error |B - A| / |A|")


def _left_out(comparison: Comparison, drawn: int) -> str:
    equal = sum(tensor.error == 0 for tensor in comparison.tensors)
    unbounded = sum(not math.isfinite(tensor.error) for tensor in comparison.tensors)
    counts = {
        "with an error of NaN or Inf": unbounded,
        "equal": equal,
        "of kinds with smaller errors": len(comparison.tensors) - drawn - equal - unbounded,
        "without a counterpart": comparison.unmatched,
    }
    parts = [f"{count} {what}" for what, count in counts.items() if count]
    return f"\nNot drawn: {', '.join(parts)}." if parts else ""


def _label(text: str) -> str:
    """The end of the text, with what the font cannot draw spelled out."""
    fonts = import_module("matplotlib.font_manager")
    font = fonts.get_font(fonts.findfont(fonts.FontProperties()))
    end = printable_name(text[-_LONGEST_LABEL - 1 :])
    end = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in end)
    return end if len(end) <= _LONGEST_LABEL else f"...{end[3 - _LONGEST_LABEL :]}"
