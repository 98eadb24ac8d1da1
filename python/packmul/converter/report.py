"""What `convert` did, as data and as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from packmul._base.text import printable_name, size_text
from packmul.converter.plan import VECTOR
from packmul.converter.source import is_quantized
from packmul.models.report import merge_numbered, more_bits_lines

_JSON_VERSION = 1


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    source_format: str
    format: str
    requested: str | None
    """What the mixture or an override asked for; None for a tensor that is left alone."""
    reason: str | None
    """Why it is left alone, or why its format is not the requested one."""
    nbytes: int
    notes: tuple[str, ...] = ()
    """What calibration found amiss."""
    more_bits: str | None = None
    """Why the recipe requested more bits than the format that was named."""


@dataclass(frozen=True, repr=False)
class ConversionReport:
    output: str
    format: str
    """The mixture's name, or the format's where there is no mixture."""
    architecture: str | None
    layout: str
    """Whose tensor names the file has: "llama.cpp" or "state_dict"."""
    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...]
    bytes_before: int
    """Of the tensors, like `bytes_after`."""
    method: str | None = None
    """The calibration method, if there was one."""

    @property
    def bytes_after(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes_after / max(1, sum(prod(tensor.shape) for tensor in self.tensors))

    @property
    def fallbacks(self) -> tuple[TensorReport, ...]:
        return tuple(t for t in self.tensors if t.requested not in (None, t.format))

    @property
    def left_in_float(self) -> tuple[TensorReport, ...]:
        return tuple(t for t in self.tensors if t.reason and not is_quantized(t.format))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": _JSON_VERSION,
            **asdict(self),
            "bytes_after": self.bytes_after,
            "bits_per_weight": self.bits_per_weight,
            "fallbacks": [asdict(tensor) for tensor in self.fallbacks],
            "left_in_float": [tensor.name for tensor in self.left_in_float],
        }

    def lines(self) -> list[str]:
        counts = Counter(tensor.format for tensor in self.tensors).most_common()
        recipe = self.format if self.method is None else f"{self.format} by {self.method}"
        lines = [
            f"{self.output}: {recipe}, {size_text(self.bytes_before)} -> "
            f"{size_text(self.bytes_after)}, {self.bits_per_weight:.2f} bits a weight",
            "Tensors: " + ", ".join(f"{count} {format}" for format, count in counts),
            *more_bits_lines((it.more_bits, it.format, it.nbytes) for it in self.tensors),
        ]
        groups: dict[str, list[TensorReport]] = defaultdict(list)
        for tensor in sorted(self.tensors, key=lambda t: (t.requested is None, t.reason == VECTOR)):
            if tensor.reason is not None:
                groups[_heading(tensor)].append(tensor)
        for tensor in self.tensors:
            for note in tensor.notes:
                groups[f"Calibration: {note}"].append(tensor)
        for heading, tensors in groups.items():
            size = size_text(sum(tensor.nbytes for tensor in tensors))
            if tensors[0].reason == VECTOR:
                lines.append(f"{heading} ({len(tensors)} of them, {size})")
            else:
                lines.append(f"{heading} ({size}):")
                lines += [f"  {name}" for name in merge_numbered(t.name for t in tensors)]
        return lines

    def __repr__(self) -> str:
        return "\n".join(map(printable_name, (*self.lines(), *self.notes)))


def _heading(tensor: TensorReport) -> str:
    action = "Left in" if tensor.requested is None else "Fallback to"
    reason = "norms, biases and other vectors" if tensor.reason == VECTOR else tensor.reason
    return f"{action} {tensor.format}: {reason}"
