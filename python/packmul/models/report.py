"""What became of each weight, as data and as text. Pickled models name these classes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from math import prod
from typing import Any

from packmul._base.text import printable_name, size_text
from packmul.checkpoints.reading import PLAIN_DTYPES

VECTOR = "a vector"

_JSON_VERSION = 1
_LAYER_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?=\.)")


@dataclass(frozen=True)
class WeightReport:
    """What became of one parameter, or of one tensor of a file."""

    name: str
    tied: tuple[str, ...]
    """The other names of the same values."""
    shape: tuple[int, ...]
    format: str | None
    """None for a model's weight that is left in float. A file's tensors all have one."""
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
    source_format: str | None = field(default=None, compare=False)


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Each weight's outcome. Sizes cover all parameters and count tied ones once."""

    weights: tuple[WeightReport, ...]
    vector_bytes: int
    """Biases, norm weights and other vectors, which always stay in float."""
    vector_values: int = 0

    @classmethod
    def of(cls, tensors: Iterable[WeightReport], /, **others: Any) -> Any:
        weights, vectors = list[WeightReport](), list[WeightReport]()
        for tensor in tensors:
            (vectors if tensor.reason == VECTOR else weights).append(tensor)
        sizes = sum(it.bytes_after for it in vectors), sum(prod(it.shape) for it in vectors)
        return cls(tuple(weights), *sizes, **others)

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
        return "\n".join(map(printable_name, self.lines()))

    def lines(self) -> list[str]:
        widened, groups = defaultdict(list), defaultdict(list)
        for weight in self.weights:
            if weight.more_bits is not None and weight.format is not None:
                widened[weight.more_bits].append(weight)
            if weight.reason is not None:
                groups[_heading(weight)].append(weight)
            for note in weight.notes:
                groups[f"Calibration: {note}"].append(weight)
        sizes = f"{size_text(self.bytes_before)} -> {size_text(self.bytes_after)}"
        lines = [f"{self._title()}: {sizes}, {self.bits_per_weight:.2f} bits a weight"]
        for reason, weights in widened.items():
            lines.append(f"More bits for {reason}: {_counts(weights)} ({_size(weights)})")
        for heading, weights in groups.items():
            lines.append(f"{heading} ({_size(weights)}):")
            names = (" = ".join((weight.name, *weight.tied)) for weight in weights)
            lines += [f"  {name}" for name in merge_numbered(names)]
        if self.vector_bytes:
            size = size_text(self.vector_bytes)
            lines.append(f"Left in float: biases and other vectors ({size})")
        return lines

    def _title(self) -> str:
        formats = f" ({_counts(self.packed)})" if self.packed else ""
        return f"Packed {len(self.packed)} of {len(self.weights)} weights{formats}"


@dataclass(frozen=True, repr=False, kw_only=True)
class ConversionReport(QuantizationReport):
    """With what only a file has."""

    output: str
    format: str
    """The mixture's name, or the format's where there is no mixture."""
    architecture: str | None
    layout: str
    """Whose tensor names the file has: "llama.cpp" or "state_dict"."""
    tensors: tuple[WeightReport, ...]
    """In the file's order, and with the vectors."""
    notes: tuple[str, ...]
    method: str | None
    """The calibration method, if there was one."""

    @property
    def bytes_before(self) -> int:
        return sum(tensor.bytes_before for tensor in self.tensors)

    @property
    def left_in_float(self) -> tuple[WeightReport, ...]:
        return tuple(it for it in self.tensors if it.reason and it.format in PLAIN_DTYPES)

    def to_dict(self) -> dict[str, Any]:
        own = "output", "format", "architecture", "layout", "notes", "method"
        sizes = "bytes_before", "bytes_after", "bits_per_weight"
        return {
            "version": _JSON_VERSION,
            **{key: getattr(self, key) for key in (*own, *sizes)},
            "tensors": list(map(_as_json, self.tensors)),
            "fallbacks": list(map(_as_json, self.fallbacks)),
            "left_in_float": [tensor.name for tensor in self.left_in_float],
        }

    def __repr__(self) -> str:
        return "\n".join(map(printable_name, (*self.lines(), *self.notes)))

    def _title(self) -> str:
        recipe = self.format if self.method is None else f"{self.format} by {self.method}"
        return f"{self.output} in {recipe} ({_counts(self.tensors)})"


def _as_json(tensor: WeightReport) -> dict[str, Any]:
    keys = "name", "shape", "source_format", "format", "requested", "reason", "notes", "more_bits"
    return {key: getattr(tensor, key) for key in keys} | {"nbytes": tensor.bytes_after}


def _counts(weights: Iterable[WeightReport]) -> str:
    counts = Counter(weight.format for weight in weights).most_common()
    return ", ".join(f"{count} {format}" for format, count in counts)


def _size(weights: Iterable[WeightReport]) -> str:
    return size_text(sum(weight.bytes_after for weight in weights))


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
