"""What `quantize_model` did, as data and as text."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from packmul._base.text import size_text

_LAYER_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?=\.)")


@dataclass(frozen=True)
class WeightReport:
    """What became of one parameter of two or more dimensions."""

    name: str
    tied: tuple[str, ...]
    """The other names of the same values."""
    shape: tuple[int, ...]
    format: str | None
    """None for a weight left in float."""
    requested: str | None
    """None where packing was not tried."""
    reason: str | None
    """Why it was not packed as requested; None if it was."""
    bytes_before: int
    bytes_after: int
    notes: tuple[str, ...] = ()
    """What calibration found amiss."""


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Each weight's outcome. Sizes cover all parameters and count tied ones once."""

    weights: tuple[WeightReport, ...]
    vector_bytes: int
    """Biases, norm weights and other vectors, which always stay in float."""

    @property
    def packed(self) -> tuple[WeightReport, ...]:
        return tuple(weight for weight in self.weights if weight.format is not None)

    @property
    def fallbacks(self) -> tuple[WeightReport, ...]:
        return tuple(w for w in self.packed if w.requested not in (None, w.format))

    @property
    def left_in_float(self) -> tuple[WeightReport, ...]:
        return tuple(weight for weight in self.weights if weight.format is None)

    @property
    def bytes_before(self) -> int:
        return self.vector_bytes + sum(weight.bytes_before for weight in self.weights)

    @property
    def bytes_after(self) -> int:
        return self.vector_bytes + sum(weight.bytes_after for weight in self.weights)

    def __getitem__(self, name: str) -> WeightReport:
        """The weight with this parameter name or layer name."""
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, WeightReport]:
        named = ((name, it) for it in self.weights[::-1] for name in (it.name, *it.tied))
        return {key: it for name, it in named for key in (name, name.removesuffix(".weight"))}

    def __iter__(self) -> Iterator[WeightReport]:
        return iter(self.weights)

    def __repr__(self) -> str:
        counts = Counter(weight.format for weight in self.packed).most_common()
        formats = ", ".join(f"{count} {name}" for name, count in counts)
        lines = [
            f"Packed {len(self.packed)} of {len(self.weights)} weights"
            + (f" ({formats})" if formats else "")
            + f": {size_text(self.bytes_before)} -> {size_text(self.bytes_after)}"
        ]
        groups: dict[str, list[WeightReport]] = defaultdict(list)
        for weight in self.weights:
            if weight.reason is not None:
                groups[_heading(weight)].append(weight)
            for note in weight.notes:
                groups[f"Calibration: {note}"].append(weight)
        for heading, weights in groups.items():
            lines.append(f"{heading} ({size_text(sum(w.bytes_after for w in weights))}):")
            names = (" = ".join((weight.name, *weight.tied)) for weight in weights)
            lines += [f"  {name}" for name in merge_numbered(names)]
        if self.vector_bytes:
            lines.append(
                f"Left in float: biases and other vectors ({size_text(self.vector_bytes)})"
            )
        return "\n".join(lines)


def _heading(weight: WeightReport) -> str:
    if weight.format is None:
        return f"Left in float: {weight.reason}"
    action = "Kept as" if weight.requested is None else "Fell back to"
    return f"{action} {weight.format}: {weight.reason}"


def merge_numbered(names: Iterable[str]) -> Iterator[str]:
    """Turns h.0.fc, h.1.fc and h.3.fc into h.{0-1,3}.fc."""
    indices: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if match := _LAYER_INDEX.search(name):
            indices[name[: match.start()], name[match.end() :]].append(int(match[0]))
        else:
            indices[name, ""] = []
    for (before, after), numbers in indices.items():
        ranges = ",".join(_ranges(numbers))
        yield before + (f"{{{ranges}}}" if len(numbers) > 1 else ranges) + after


def _ranges(numbers: list[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)
