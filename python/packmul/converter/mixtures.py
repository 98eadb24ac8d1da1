"""The formats and mixtures that a GGUF can hold."""

from __future__ import annotations

from packmul import Error, format_info, formats
from packmul._base.formats import has_own_rows
from packmul.recipe.mixtures import Mixture, mixture_names

# `general.file_type`.
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10,
    "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16,
    "q5_k_m": 17, "q6_k": 18, "q2_k_s": 21, "iq4_nl": 25, "iq4_xs": 30, "bf16": 32, "tq1_0": 36,
    "tq2_0": 37, "mxfp4": 38, "nvfp4": 39, "q1_0": 40, "q2_0": 41, "iq2_xxs": 19, "iq2_xs": 20,
    "iq3_xs": 22, "iq3_xxs": 23, "iq1_s": 24, "iq3_s": 26, "iq3_m": 27, "iq2_s": 28, "iq2_m": 29,
    "iq1_m": 31,
}  # fmt: skip


def file_type(mixture: Mixture) -> int | None:
    names = (mixture.name, mixture.format, f"{mixture.format}_s")
    return next((_FILE_TYPES[name] for name in names if name in _FILE_TYPES), None)


def writable_mixture(name: str, *, pure: bool = False) -> Mixture:
    if not isinstance(name, str) or name.lower() not in (*formats(), *mixture_names()):
        choices = ", ".join((*writable_formats(), *mixture_names()))
        raise Error(f"there is no format {name!r} to convert to; choose from {choices}")
    mixture = Mixture.named(name, pure=pure)
    writable_format(mixture.format)
    return mixture


def writable_formats() -> list[str]:
    return [it.name for it in map(format_info, formats()) if not has_own_rows(it)]


def writable_format(name: str) -> str:
    info = format_info(name)
    if has_own_rows(info):
        nearest = "q4_k" if info.bits < 6 else "q8_0"
        raise Error(f"GGUF has no type for {info.name}; {nearest} is the nearest")
    return info.name
