"""A quantized weight as a scheme stores it, and what it unpacks to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul._native import Error
from packmul.checkpoints.json_files import parse_json
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import Bytes, Entry, Floats

Shape = tuple[int, ...]

WORDS = ("I32", "U32")
INDICES = ("I32", "I64")


@dataclass(frozen=True)
class Codes:
    """For `from_codes`. The matrix may have other rows than the weight, and padding at its end."""

    codes: Bytes
    scales: Floats
    #: A type of safetensors that holds the scales exactly.
    scale_kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    zero_points: Bytes | None = None
    #: The input that each column meets, if they are out of order.
    order: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class Blocks:
    """For `from_blocks`. The shape may have more rows than the weight."""

    blocks: Bytes
    shape: Shape
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    name: str
    format: str
    shape: Shape
    #: The codes first.
    parts: tuple[Entry, ...]
    unpack: Callable[[], Codes | Blocks]
    #: Whether the weight is the transpose of what is unpacked.
    is_transposed: bool = False
    #: A factor on each input.
    input_scale: Entry | None = None


class Parts:
    """The tensors whose names start alike, checked as a scheme takes them."""

    def __init__(self, entries: Mapping[str, Entry], prefix: str, witness: Entry) -> None:
        self._entries, self.prefix, self.witness = entries, prefix, witness
        self._taken: dict[str, Entry] = {}

    def __contains__(self, role: str) -> bool:
        return self.prefix + role in self._entries

    @property
    def module(self) -> str:
        return self.prefix.removesuffix(".")

    def anew(self) -> "Parts":
        return Parts(self._entries, self.prefix, self.witness)

    def take(self, role: str, kinds: Collection[str] = (), *shapes: Sequence[int | None]) -> Entry:
        """The tensor, which has one of the kinds and one of the shapes. None fits any size."""
        if (entry := self._entries.get(self.prefix + role)) is None:
            raise Error(f"{self.witness.where} needs {self.prefix + role!r}, which is missing")
        if kinds and entry.kind not in kinds:
            raise Error(f"{entry.where} is {entry.kind}, and must be {' or '.join(kinds)}")
        if entry.nbytes == 0:
            raise Error(f"{entry.where} is empty")
        if shapes and not any(_fits(entry.shape, shape) for shape in shapes):
            wanted = " or ".join(dict.fromkeys(map(_shape_text, shapes)))
            raise Error(f"{entry.where} has the shape {list(entry.shape)}, and must have {wanted}")
        self._taken[role] = entry
        return entry

    def optional(
        self, role: str, kinds: Collection[str] = (), *shapes: Sequence[int | None]
    ) -> Entry | None:
        return self.take(role, kinds, *shapes) if role in self else None

    def settings(self, role: str) -> Settings:
        """Those that a tensor holds as JSON."""
        text = self.take(role, ["U8"])
        return Settings(text.where, parse_json(text.read_bytes().tobytes(), text.where))

    def layer(
        self, format: str, shape: Shape, unpack: Callable[[], Codes | Blocks], role: str = "weight"
    ) -> Layer:
        return Layer(self.prefix + role, format, shape, tuple(self._taken.values()), unpack)


class Entries(dict[str, Entry]):
    """A checkpoint's stored tensors by name."""

    def layers_with(self, *roles: str) -> list[Parts]:
        """Each layer that has a tensor in one of the roles."""
        found: dict[str, Parts] = {}
        for key, entry in self.items():
            for role in roles:
                if key == role or key.endswith(f".{role}"):
                    prefix = key.removesuffix(role)
                    found.setdefault(prefix, Parts(self, prefix, entry))
        return list(found.values())


def _fits(shape: Shape, wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(it in (None, size) for size, it in pairs)


def _shape_text(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
