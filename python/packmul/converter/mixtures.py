"""What a `--format` name means: one format for most matrices, and more bits for a few.

The names and their choices are llama-quantize's, so a file has the size that its name promises.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from packmul import Error, format_info, formats
from packmul._base.formats import has_own_rows

Role = Literal[
    "head", "embedding", "value", "key", "query", "attention_output", "gate_or_up", "down"
]


@dataclass(frozen=True)
class Place:
    """Where a matrix sits: number `index` of the `count` that differ only in their layer."""

    role: Role
    index: int
    count: int
    heads_per_key: int
    experts: int
    has_statistics: bool = False
    """Whether rounding is guided by calibration or an importance matrix."""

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


def _in_the_middle(place: Place) -> bool:
    return place.count // 8 <= place.index < 7 * place.count // 8


def _unguided(place: Place) -> bool:
    return not place.has_statistics


def _first_eighth_unguided(place: Place) -> bool:
    return _first_eighth(place) and _unguided(place)


def _first_eighth_guided(place: Place) -> bool:
    return _first_eighth(place) and place.has_statistics


def _eight_experts(place: Place) -> bool:
    return place.experts == 8


_MEDIUM: tuple[_Rule, ...] = (
    ("value", lambda place: place.is_sensitive, "q6_k"),
    ("down", lambda place: place.is_sensitive, "q6_k"),
)
_IQ4: tuple[_Rule, ...] = (
    ("value", _shared_widely, "q5_k"),
    ("down", _first_eighth_unguided, "q5_k"),
)
_FEW_LEVELS: tuple[_Rule, ...] = (("embedding", _always, "q4_k"),)
# Beside eight experts, attention is a small part of the model.
_EXPERT_KEYS: tuple[_Rule, ...] = (
    ("value", _eight_experts, "q8_0"),
    ("key", _eight_experts, "q8_0"),
)
_EXPERT_OUTPUT: _Rule = ("attention_output", _eight_experts, "q5_k")


def _below_three_bits(more: str, attention_output: str) -> tuple[_Rule, ...]:
    return (
        _EXPERT_OUTPUT,
        ("embedding", _always, more),
        ("value", lambda place: _shared_widely(place) or place.experts >= 4, "q4_k"),
        ("value", _always, more),
        ("key", _eight_experts, "q4_k"),
        ("down", _first_eighth, more),
        ("attention_output", _always, attention_output),
    )


_SMALLEST: dict[str, tuple[_Rule, ...]] = {
    "iq1_s": _below_three_bits("q2_k", "iq2_xxs"),
    "iq1_m": _below_three_bits("q2_k", "iq2_xxs"),
    "iq2_xxs": _below_three_bits("q2_k", "iq2_xxs"),
    "iq2_xs": _below_three_bits("q2_k", "iq2_xs"),
    "iq2_s": _below_three_bits("iq3_s", "iq3_s"),
    "iq2_m": _below_three_bits("iq3_s", "iq3_s"),
}
_RULES: dict[str, tuple[_Rule, ...]] = {
    "iq3_xxs": (
        _EXPERT_OUTPUT,
        ("embedding", _always, "iq3_s"),
        ("value", _shared_widely, "q4_k"),
        ("value", _unguided, "iq3_s"),
        ("key", _always, "iq2_s"),
        ("query", _always, "iq2_s"),
        ("down", _first_eighth_unguided, "q4_k"),
        ("down", _unguided, "q3_k"),
        ("attention_output", _always, "iq3_s"),
    ),
    "iq3_xs": (
        _EXPERT_OUTPUT,
        ("value", _shared_widely, "q4_k"),
        ("key", _always, "iq3_xxs"),
        ("query", _always, "iq3_xxs"),
        ("gate_or_up", _in_the_middle, "iq3_xxs"),
    ),
    "iq3_s": (_EXPERT_OUTPUT, ("value", _shared_widely, "q4_k")),
    "iq3_m": (
        _EXPERT_OUTPUT,
        ("value", _always, "q4_k"),
        ("down", _first_eighth, "q4_k"),
        ("down", lambda place: _eight_experts(place) and place.is_sensitive, "q4_k"),
        ("attention_output", _always, "q4_k"),
    ),
    "q4_0": (("down", _first_eighth_guided, "q4_1"),),
    "q5_0": (("down", _first_eighth_guided, "q5_1"),),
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
_CODEBOOK_MIXTURES = {"iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"}

# `general.file_type`.
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10,
    "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16,
    "q5_k_m": 17, "q6_k": 18, "q2_k_s": 21, "iq4_nl": 25, "iq4_xs": 30, "bf16": 32, "tq1_0": 36,
    "tq2_0": 37, "mxfp4": 38, "nvfp4": 39, "q1_0": 40, "q2_0": 41, "iq2_xxs": 19, "iq2_xs": 20,
    "iq3_xs": 22, "iq3_xxs": 23, "iq1_s": 24, "iq3_s": 26, "iq3_m": 27, "iq2_s": 28, "iq2_m": 29,
    "iq1_m": 31,
}  # fmt: skip


@dataclass(frozen=True)
class Mixture:
    name: str
    format: str
    is_pure: bool = False
    has_statistics: bool = False

    @staticmethod
    def named(name: str) -> Mixture:
        """A format's or a mixture's name, in any case."""
        lower = name.lower() if isinstance(name, str) else name
        if lower in mixture_names():
            return Mixture(lower, _CODEBOOK_MIXTURES.get(lower, lower.rpartition("_")[0]))
        if lower not in formats():
            choices = ", ".join((*writable_formats(), *mixture_names()))
            raise Error(f"there is no format {name!r} to convert to; choose from {choices}")
        return Mixture(lower, writable_format(lower))

    def for_model(self, *, is_for_llama_cpp: bool, pure: bool) -> Mixture:
        """A format's own name stands for a mixture only where it does so to llama-quantize."""
        if pure or not (is_for_llama_cpp or self.name != self.format):
            return replace(self, name=self.format, is_pure=True)
        return replace(self, name=_ALIASES.get(self.name, self.name))

    @property
    def file_type(self) -> int | None:
        names = (self.name, self.format, f"{self.format}_s")
        return next((_FILE_TYPES[name] for name in names if name in _FILE_TYPES), None)

    def format_at(self, place: Place | None) -> str:
        if self.is_pure or format_info(self.format).bits > 8:
            return self.format
        # This one mixture is mostly not the format that it is named for.
        usual = "iq2_xs" if self.name == "iq2_s" else self.format
        if place is None:
            return usual
        if place.role == "head":
            return "q5_k" if self.name in (*_SMALLEST, "iq3_xxs") else "q6_k"
        place = replace(place, has_statistics=self.has_statistics)
        rules = _SMALLEST.get(self.name) or (*_EXPERT_KEYS, *_RULES.get(self.name, ()))
        holding = (format for role, holds, format in rules if role == place.role and holds(place))
        format = next(holding, usual)
        is_70b_value = place.role == "value" and place.count == 80 and place.heads_per_key > 1
        gets_more = is_70b_value and format in ("q3_k", "q4_k") and self.name not in _SMALLEST
        return "q5_k" if gets_more else format


def mixture_names() -> list[str]:
    """The names that are not also a format's."""
    return [name for name in (*_SMALLEST, *_RULES) if name not in formats()]


def writable_formats() -> list[str]:
    return [it.name for it in map(format_info, formats()) if not has_own_rows(it)]


def writable_format(name: str) -> str:
    info = format_info(name)
    if has_own_rows(info):
        nearest = "q4_k" if info.bits < 6 else "q8_0"
        raise Error(f"GGUF has no type for {info.name}; {nearest} is the nearest")
    return info.name
