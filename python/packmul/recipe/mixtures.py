"""What a format's name means for a model: one format for most matrices, and more bits for a few.

The names and their choices are llama-quantize's, so a file has the size that its name promises.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from packmul import Error, format_info, formats
from packmul._base.formats import full_name, has_own_rows
from packmul.recipe.places import Place, Role

if TYPE_CHECKING:
    import torch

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
    # llama.cpp has no tensor scale for a table, where the small rows of rare tokens need one.
    "nvfp4": (("embedding", _always, "iq4_nl"),),
    "tq1_0": _FEW_LEVELS,
    "tq2_0": _FEW_LEVELS,
    "q2_0": _FEW_LEVELS,
}
# Keys and values that heads share are small, so their bits cost little.
_INT4: tuple[_Rule, ...] = (
    ("value", lambda place: place.heads_per_key >= 3, "q8_0"),
    ("key", lambda place: place.heads_per_key >= 3, "q8_0"),
    ("down", lambda place: place.count - place.index <= place.count // 8, "q6_k"),
)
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
    def named(name: str, *, pure: bool = False) -> Mixture:
        """A format's or a mixture's name, in any case."""
        if not isinstance(pure, bool):
            raise Error(f"pure is True or False, not {pure!r}")
        if is_mixture(name):
            name = name.lower()
            format = _CODEBOOK_MIXTURES.get(name, name.rpartition("_")[0])
        else:
            name = format = format_info(name).name
        return Mixture(format if pure else _ALIASES.get(name, name), format, pure)

    @property
    def head_format(self) -> str:
        return "q5_k" if self.name in (*_SMALLEST, "iq3_xxs") else "q6_k"

    @property
    def file_type(self) -> int | None:
        names = (self.name, self.format, f"{self.format}_s")
        return next((_FILE_TYPES[name] for name in names if name in _FILE_TYPES), None)

    def format_at(self, place: Place) -> str:
        """For a matrix other than the head."""
        # This one mixture is mostly not the format that it is named for.
        usual = "iq2_xs" if self.name == "iq2_s" else self.format
        if has_own_rows(info := format_info(self.format)):  # llama-quantize has no such name
            is_int4_for_text = info.base_name == "int4" and place.is_for_text
            return _first_holding(_INT4 if is_int4_for_text else (), place) or usual
        place = replace(place, has_statistics=self.has_statistics)
        rules = _SMALLEST.get(self.name) or (*_EXPERT_KEYS, *_RULES.get(self.name, ()))
        format = _first_holding(rules, place) or usual
        is_70b_value = place.role == "value" and place.count == 80 and place.heads_per_key > 1
        gets_more = is_70b_value and format in ("q3_k", "q4_k") and self.name not in _SMALLEST
        return "q5_k" if gets_more else format


def _first_holding(rules: tuple[_Rule, ...], place: Place) -> str | None:
    return next((it for role, holds, it in rules if role == place.role and holds(place)), None)


def mixture_names() -> list[str]:
    """The names that are not also a format's."""
    return [name for name in (*_SMALLEST, *_RULES) if name not in formats()]


def is_mixture(name: object) -> bool:
    return isinstance(name, str) and name.lower() in mixture_names()


def name_with_options(
    name: str | None, group_size: int | None, scaling: str | None, scale_dtype: torch.dtype | None
) -> str | None:
    """The full name of a format, or the name of a mixture, which takes no options."""
    options = group_size, scaling, scale_dtype
    if name is None:
        if options != (None, None, None):
            raise Error("group_size, scaling and scale_dtype need a format.")
        return None
    format = full_name(Mixture.named(name).format if is_mixture(name) else name, *options)
    return name.lower() if is_mixture(name) else format


def writable_formats() -> list[str]:
    """Those that a GGUF can hold."""
    return [it.name for it in map(format_info, formats()) if not has_own_rows(it)]


def check_writable(format: str) -> None:
    if has_own_rows(info := format_info(format)):
        nearest = "q4_k" if info.bits < 6 else "q8_0"
        raise Error(f"GGUF has no type for {info.name}; {nearest} is the nearest")


def check_convertible(name: str) -> None:
    if not isinstance(name, str) or name.lower() not in (*formats(), *mixture_names()):
        choices = ", ".join((*writable_formats(), *mixture_names()))
        raise Error(f"there is no format {name!r} to convert to; choose from {choices}")
    check_writable(Mixture.named(name).format)
