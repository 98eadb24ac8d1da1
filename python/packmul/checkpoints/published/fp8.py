"""8-bit floats with a scale for the tensor, for each row or for each tile."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published.layer import Codes, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS, Entry, Floats

FORMATS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2"}
_SCALES = (*FLOATS, "U8", "F8_E8M0")
_USUAL_TILE = (128, 128)
_WEIGHTS = ("weight", "gate_up_proj", "up_proj", "down_proj")
# Despite its name, the first multiplies too, except in GPTQModel's files.
_SUFFIXES = ("_scale_inv", "_scale")
MARKS = tuple(weight + suffix for weight in _WEIGHTS for suffix in _SUFFIXES)


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    settings.choice("weight_scale_semantics", among=["inverse"], default="inverse")
    settings.choice("expert_dtype", among=["fp8"], default="fp8")
    for weight in _WEIGHTS:
        roles = [weight + suffix for suffix in _SUFFIXES]
        for parts in entries.layers_with(weight, *roles):
            scale = next((role for role in roles if role in parts), None)
            # Without settings, 8-bit floats that have no scale are a plain cast.
            if scale is not None or (settings.values and parts.witness.kind.startswith("F8")):
                own = settings.of_module(parts.module)
                is_tiled = own.get("weight_block_size") is not None
                tile = own.sizes("weight_block_size", 2) if is_tiled else _USUAL_TILE
                read = _factor_reader(own, is_inverse=scale == roles[0])
                yield layer(parts, scale or roles[0], tile, weight, read_factors=read)


def is_from_gptqmodel(settings: Settings) -> bool:
    """Its scales divide, also where it does not say so."""
    return settings.get("weight_scale_semantics", "weight_scale_method") is not None


def _factor_reader(settings: Settings, *, is_inverse: bool) -> Callable[[Entry], Floats]:
    if is_inverse and is_from_gptqmodel(settings):
        return _reciprocals
    return _not_divisors if is_inverse and not settings.values else Entry.read_floats


def _reciprocals(scales: Entry) -> Floats:
    divisors = scales.read_floats()
    if divisors.min() < np.finfo(np.float32).tiny:
        raise Error(f"{scales.where} divides the weight, and must be positive")
    return np.asarray(1 / divisors)


def _not_divisors(scales: Entry) -> Floats:
    """As factors, GPTQModel's would put a weight above 448 in every row."""
    factors = scales.read_floats()
    if factors.min() >= 1 and factors.max() > 1:
        raise Error(
            f"{scales.where} is large enough to be a divisor, and no config.json beside the file "
            "says whether it is one"
        )
    return factors


def layer(
    parts: Parts,
    scale_role: str,
    tile: tuple[int, ...] | None = None,
    role: str = "weight",
    format: str | None = None,
    read_factors: Callable[[Entry], Floats] = Entry.read_floats,
) -> Layer:
    """The scales' shape tells what each covers. With a `format`, the codes may be plain bytes."""
    codes = parts.take(role, [*FORMATS, "U8"] if format else FORMATS)
    if not codes.shape:
        raise Error(f"{codes.where} is a single number, and no weight")
    # A convolution's row is all that one output meets.
    is_stack = len(codes.shape) == 3 and role != "weight"
    stack = codes.shape[:1] if is_stack else ()
    rows, *rest = codes.shape[len(stack) :] if len(codes.shape) > 1 else (1, *codes.shape)
    columns = prod(rest)

    scales = parts.take(scale_role, _SCALES)
    tiles = {(*stack, rows, 1): (1, columns), (*stack, rows): (1, columns)}
    tiles |= {stack + ones: (rows, columns) for ones in ((), (1,), (1, 1))}
    if tile is not None:
        tiles[(*stack, divided_up(rows, tile[0]), divided_up(columns, tile[1]))] = tile[0], tile[1]
    if prod(scales.shape) == 1 == prod(stack) and len(scales.shape) > 2:
        tiles[scales.shape] = rows, columns
    height, width = tiles[parts.take(scale_role, _SCALES, *tiles).shape]
    format = FORMATS.get(codes.kind, format or "fp8")
    is_mx = format == "fp8" and scales.kind not in FLOATS and (height, width) == (1, 32)

    def unpack() -> Codes:
        factors = read_factors(scales).reshape(prod(stack), divided_up(rows, height), -1)
        by_row = factors[:, np.arange(rows) // height].reshape(prod(stack) * rows, -1)
        kind = scales.kind if scales.kind in FLOATS and read_factors is not _reciprocals else "F32"
        options = {} if is_mx else _options(width, columns)
        return Codes(codes.read_bytes().reshape(-1, columns), by_row, kind, options)

    return parts.layer("mxfp8" if is_mx else format, codes.shape, unpack, role)


def _options(width: int, columns: int) -> dict[str, Any]:
    """One scale is repeated for each row, so that weights with different ones can be stacked."""
    if width >= columns:
        return {"scaling": "row"}
    return {"scaling": "block"} if width == _USUAL_TILE[1] else {"group_size": width}
