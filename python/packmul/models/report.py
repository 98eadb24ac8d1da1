"""What `quantize_model` did, as data and as text."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod

from torch import Tensor, nn

from packmul._base.text import printable_name, size_text
from packmul.models.slots import stored_bytes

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
    more_bits: str | None = None
    """Why the recipe requested more bits than the format that was named."""


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Each weight's outcome. Sizes cover all parameters and count tied ones once."""

    weights: tuple[WeightReport, ...]
    vector_bytes: int
    """Biases, norm weights and other vectors, which always stay in float."""
    vector_values: int = 0

    @staticmethod
    def of(weights: Iterable[WeightReport], vectors: Iterable[Tensor]) -> QuantizationReport:
        known = [vector for vector in vectors if not nn.parameter.is_lazy(vector)]
        sizes = sum(map(stored_bytes, known)), sum(vector.numel() for vector in known)
        return QuantizationReport(tuple(weights), *sizes)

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

    @property
    def bits_per_weight(self) -> float:
        """Over all parameters, packed or not."""
        values = self.vector_values + sum(prod(it.shape) for it in self.weights if it.shape)
        return 8 * self.bytes_after / max(1, values)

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
            + f", {self.bits_per_weight:.2f} bits a weight",
            *more_bits_lines((it.more_bits, it.format, it.bytes_after) for it in self.packed),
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
        return "\n".join(map(printable_name, lines))


def more_bits_lines(weights: Iterable[tuple[str | None, str | None, int]]) -> Iterator[str]:
    """A line for each reason, from each weight's reason, format and size."""
    groups: dict[str, list[tuple[str | None, int]]] = defaultdict(list)
    for reason, format, size in weights:
        if reason is not None:
            groups[reason].append((format, size))
    for reason, members in groups.items():
        counts = Counter(format for format, _ in members).most_common()
        formats = ", ".join(f"{count} {name}" for name, count in counts)
        yield f"More bits for {reason}: {formats} ({size_text(sum(size for _, size in members))})"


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
