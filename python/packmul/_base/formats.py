"""The table of formats, and between a full name, such as "int4_g32_bf16", and its keywords."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

from packmul import _native
from packmul._native import Error, Format, layouts

if TYPE_CHECKING:
    import torch

_INT8 = Format("int8")
_SCALINGS = ("row", "tensor", "block")
_SCALE_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


def formats() -> list[str]:
    """Every format's name."""
    return [format.name for format in _native.formats()]


def format_info(
    name: str,
    *,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
) -> Format:
    """A format's `name`, `block_values`, `block_bytes`, `bits` and the like.

    The options are those of `quantize`. The result's `name` includes them.
    """
    return Format(full_name(name, group_size, scaling, scale_dtype))


def has_own_rows(format: Format) -> bool:
    """Whether its scales start anew in each row, so rows have any length and cannot be recut."""
    return format.has_row_scales or format.is_grouped


def dense_format(format: Format) -> Format:
    """The one with the same values whose rows all have one size."""
    return _INT8 if format.is_sparse else format


def is_codebook(format: Format) -> bool:
    """Whether a code stands for several values."""
    return layouts.records(format).layout.family == layouts.Family.codebook


def full_name(
    name: str,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
) -> str:
    """The name may have options already, which the keywords must not contradict."""
    if not isinstance(name, str):
        raise Error(f"a format is a name such as 'q4_k', not {type(name).__name__}.")
    format = Format(name.encode(errors="replace").decode())
    if group_size is None and scaling is None and scale_dtype is None:
        return format.name
    if not takes_options(format):
        raise Error(f"{format.name} takes no group_size, scaling or scale_dtype.")
    written = name.lower().removeprefix(format.base_name).split("_")[1:]
    groups = {it for it in written if it not in _SCALE_DTYPES}
    types = {it for it in written if it in _SCALE_DTYPES}
    if group_size is not None:
        groups.add(_group_suffix(group_size))
    if scaling is not None:
        groups.add(_scaling_suffix(scaling))
    if scale_dtype is not None:
        types.add(_type_suffix(scale_dtype))
    for suffixes in (groups, types):
        if len(suffixes) > 1:
            choices = " and ".join(sorted(suffixes))
            raise Error(f"the options of {name} contradict each other: {choices}.")
    return Format("_".join([format.base_name, *groups, *types])).name


def takes_options(format: Format) -> bool:
    return format.scale_type in _SCALE_DTYPES or format.name == "int8"


def names_scale_type(name: str) -> bool:
    return name.lower().rpartition("_")[2] in _SCALE_DTYPES


def options_of(format: Format) -> dict[str, Any]:
    """The keywords that make it from its base name, defaults included."""
    if format.scale_type not in _SCALE_DTYPES:
        return {}
    import torch  # the rest of this module works without it

    options = {"scale_dtype": getattr(torch, _SCALE_DTYPES[format.scale_type])}
    if format.scaling in _SCALINGS:
        return {"scaling": format.scaling, **options}
    return {"group_size": format.group_values, **options}


def _group_suffix(size: object) -> str:
    if not isinstance(size, Integral) or not (size == -1 or (int(size) > 0 and size % 16 == 0)):
        raise Error(f"group_size is a positive multiple of 16, or -1 for the row, not {size!r}.")
    return "row" if size == -1 else f"g{size}"


def _scaling_suffix(scaling: str) -> str:
    if scaling not in _SCALINGS:
        raise Error(f"scaling is 'row', 'tensor' or 'block', not {scaling!r}.")
    return scaling


def _type_suffix(dtype: object) -> str:
    for suffix, name in _SCALE_DTYPES.items():
        if str(dtype).removeprefix("torch.") == name:
            return suffix
    raise Error(f"scale_dtype is torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}.")
