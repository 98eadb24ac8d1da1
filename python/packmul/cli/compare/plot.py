"""Draws a comparison: a line for each kind of tensor, and on it a dot for each layer's."""

from __future__ import annotations

import io
import math
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import printable_name
from packmul.cli.compare.report import Comparison, Difference, percent
from packmul.cli.options import check_writable, write_whole

_ENDINGS = (".png", ".svg", ".pdf")
_MOST_KINDS = 40
_LONGEST_LABEL = 60
_MARKERS = "osD^vP<>X"


def check(path: Path) -> None:
    """Fails before the work rather than after it."""
    if path.suffix.lower() not in _ENDINGS:
        raise Error(f"the plot {str(path)!r} must end in {', '.join(_ENDINGS)}")
    check_writable(path)
    import_optional("matplotlib", "--plot")


def save(comparison: Comparison, path: Path) -> None:
    picture = io.BytesIO()
    # Names are text, not formulas, whatever the user's own settings say.
    with import_module("matplotlib").rc_context({"text.parse_math": False, "text.usetex": False}):
        _draw(comparison).savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    write_whole(path, picture.getvalue())


def _draw(comparison: Comparison) -> Any:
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
    axes.xaxis.set_major_formatter(lambda error, _: percent(error))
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
