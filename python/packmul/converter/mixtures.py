"""What a `--format` name means: one format for most matrices, and more bits for a few.

The names and their choices are llama-quantize's, so a file has the size that its name promises.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from packmul import Error, format_info, formats

Role = Literal["head", "embedding", "value", "key", "attention_output", "down"]


@dataclass(frozen=True)
class Place:
    """Where a matrix sits: number `index` of the `count` that differ only in their layer."""

    role: Role
    index: int
    count: int
    heads_per_key: int
    experts: int

    def in_first(self, fraction: int) -> bool:
        return self.index < self.count // fraction

    @property
    def is_sensitive(self) -> bool:
        """The first and last eighth of the layers, and every third between."""
        past_first = self.index - self.count // 8
        return past_first < 0 or self.index >= 7 * self.count // 8 or past_first % 3 == 2


# The first rule that holds gives the format.
_Rule = tuple[Role, Callable[[Place], bool], str]


def _always(place: Place) -> bool:
    return True


def _shared_widely(place: Place) -> bool:
    return place.heads_per_key >= 4


def _first_eighth(place: Place) -> bool:
    return place.in_first(8)


def _eight_experts(place: Place) -> bool:
    return place.experts == 8


_MEDIUM: tuple[_Rule, ...] = (
    ("value", lambda place: place.is_sensitive, "q6_k"),
    ("down", lambda place: place.is_sensitive, "q6_k"),
)
_IQ4: tuple[_Rule, ...] = (("value", _shared_widely, "q5_k"), ("down", _first_eighth, "q5_k"))
_FEW_LEVELS: tuple[_Rule, ...] = (("embedding", _always, "q4_k"),)
# Beside eight experts, attention is a small part of the model.
_EXPERT_KEYS: tuple[_Rule, ...] = (
    ("value", _eight_experts, "q8_0"),
    ("key", _eight_experts, "q8_0"),
)
_EXPERT_OUTPUT: _Rule = ("attention_output", _eight_experts, "q5_k")

_RULES: dict[str, tuple[_Rule, ...]] = {
    "q2_k_s": (("value", _shared_widely, "q4_k"), ("down", _first_eighth, "q4_k")),
    "q2_k": (
        _EXPERT_OUTPUT,
        ("value", _shared_widely, "q4_k"),
        ("value", _always, "q3_k"),
        ("down", _always, "q3_k"),
        ("attention_output", _always, "q3_k"),
    ),
    "q3_k_s": (_EXPERT_OUTPUT,),
    "q3_k_m": (
        _EXPERT_OUTPUT,
        ("value", lambda place: place.index < 2, "q5_k"),
        ("down", lambda place: place.in_first(16), "q5_k"),
        ("value", _always, "q4_k"),
        ("down", _always, "q4_k"),
        ("attention_output", _always, "q4_k"),
    ),
    "q3_k_l": (
        ("value", _always, "q5_k"),
        ("down", _always, "q5_k"),
        ("attention_output", lambda place: not _eight_experts(place), "q5_k"),
    ),
    "q4_k_s": (
        _EXPERT_OUTPUT,
        ("value", lambda place: place.index < 4, "q5_k"),
        ("down", _first_eighth, "q5_k"),
    ),
    "q4_k_m": (_EXPERT_OUTPUT, *_MEDIUM),
    "q5_k_s": (),
    "q5_k_m": _MEDIUM,
    "iq4_nl": (_EXPERT_OUTPUT, *_IQ4),
    "iq4_xs": (_EXPERT_OUTPUT, *_IQ4),
    "tq1_0": _FEW_LEVELS,
    "tq2_0": _FEW_LEVELS,
    "q2_0": _FEW_LEVELS,
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_NEED_CALIBRATION = {"iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"}

# `general.file_type`.
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10,
    "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16,
    "q5_k_m": 17, "q6_k": 18, "q2_k_s": 21, "iq4_nl": 25, "iq4_xs": 30, "bf16": 32, "tq1_0": 36,
    "tq2_0": 37, "mxfp4": 38, "nvfp4": 39, "q1_0": 40, "q2_0": 41,
}  # fmt: skip


@dataclass(frozen=True)
class Mixture:
    name: str
    format: str
    is_pure: bool = False

    @staticmethod
    def named(name: str) -> Mixture:
        """A format's or a mixture's name, in any case."""
        lower = name.lower() if isinstance(name, str) else name
        if lower in mixture_names():
            return Mixture(lower, lower.rpartition("_")[0])
        if lower not in (*formats(), *_NEED_CALIBRATION):
            choices = ", ".join((*writable_formats(), *mixture_names()))
            raise Error(f"there is no format {name!r} to convert to; choose from {choices}")
        return Mixture(lower, writable_format(_NEED_CALIBRATION.get(lower, lower)))

    def for_model(self, *, is_for_llama_cpp: bool, pure: bool) -> Mixture:
        """A format's own name stands for a mixture only where it does so to llama-quantize."""
        if pure or not (is_for_llama_cpp or self.name != self.format):
            return replace(self, name=self.format, is_pure=True)
        return replace(self, name=_ALIASES.get(self.name, self.name))

    @property
    def file_type(self) -> int | None:
        return _FILE_TYPES.get(self.name, _FILE_TYPES.get(f"{self.format}_s"))

    def format_at(self, place: Place | None) -> str:
        if self.is_pure or place is None or format_info(self.format).bits > 8:
            return self.format
        if place.role == "head":
            return "q6_k"
        rules = (*_EXPERT_KEYS, *_RULES.get(self.name, ()))
        holding = (format for role, holds, format in rules if role == place.role and holds(place))
        format = next(holding, self.format)
        is_70b_value = place.role == "value" and place.count == 80 and place.heads_per_key > 1
        return "q5_k" if is_70b_value and format in ("q3_k", "q4_k") else format


def mixture_names() -> list[str]:
    """The names that are not also a format's."""
    return [name for name in _RULES if name.endswith(("_s", "_m", "_l"))]


def writable_formats() -> list[str]:
    return [
        it.name for it in map(format_info, formats()) if it.can_quantize and not it.has_row_scales
    ]


def writable_format(name: str) -> str:
    info = format_info(name)
    if info.has_row_scales:
        raise Error(f"GGUF has no type for {info.name}; q8_0 is the nearest")
    if not info.can_quantize:
        raise Error(f"{info.name} files load and run, but cannot be made here; try q2_k or q3_k")
    return info.name
