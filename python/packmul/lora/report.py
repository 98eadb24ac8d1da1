"""What baking lost, as data and as text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from packmul._base.text import printable_name, size_text

_MOST_SHOWN = 10


@dataclass(frozen=True)
class BakedLayer:
    """One weight. Its delta is what its adapters, and any merged by PEFT, added to it."""

    name: str
    format: str | None
    """None for a layer in float."""
    delta_norm: float
    survived: float
    """The weight's real change along the delta, as a share of the delta: 1 is all of it."""
    error: float
    """The norm of what the new weight is off by, as a share of the delta's."""
    bytes_before: int
    bytes_after: int
    is_lossy: bool
    """Whether rounding took much of the delta away, or buried it in noise."""
    has_more_bits: bool
    """Whether it got a wider format than its own, so as to keep the delta."""


@dataclass(frozen=True, repr=False)
class BakeReport:
    """Each changed weight's loss. The totals treat all of them as one vector."""

    layers: tuple[BakedLayer, ...]

    @property
    def survived(self) -> float:
        return 1 - self._mean([1 - layer.survived for layer in self.layers])

    @property
    def error(self) -> float:
        return sqrt(self._mean([layer.error**2 for layer in self.layers]))

    @property
    def lossy(self) -> tuple[BakedLayer, ...]:
        return tuple(layer for layer in self.layers if layer.is_lossy)

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __getitem__(self, name: str) -> BakedLayer:
        """The weight with this parameter name or layer name."""
        found = [layer for layer in self.layers if layer.name in (name, f"{name}.weight")]
        if not found:
            raise KeyError(name)
        return found[0]

    def __iter__(self) -> Iterator[BakedLayer]:
        return iter(self.layers)

    def __repr__(self) -> str:
        lines = [
            f"{len(self.layers)} weights, {size_text(self.bytes_before)} -> "
            f"{size_text(self.bytes_after)}: {self.survived:.1%} of the delta survives, with an "
            f"error of {self.error:.1%} of its size",
            f"{'survived':>10}{'error':>10}  {'format':<8}weight",
        ]
        if wider := Counter(layer.format for layer in self.layers if layer.has_more_bits):
            counts = ", ".join(f"{count} in {format}" for format, count in wider.most_common())
            lines[0] += f". More bits, to keep it: {counts}"
        for layer in sorted(self.layers, key=lambda it: -it.error)[:_MOST_SHOWN]:
            figures = f"{layer.survived:>10.1%}{layer.error:>10.1%}"
            lines.append(f"{figures}  {layer.format or 'float':<7} {printable_name(layer.name)}")
        if len(self.layers) > _MOST_SHOWN:
            lines.append(f"  and {len(self.layers) - _MOST_SHOWN} more with less error")
        return "\n".join(lines)

    def _mean(self, values: list[float]) -> float:
        shares = [layer.delta_norm**2 for layer in self.layers]
        total = sum(value * share for value, share in zip(values, shares, strict=True))
        return total / (sum(shares) or 1)
