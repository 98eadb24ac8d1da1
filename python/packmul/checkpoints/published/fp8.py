"""8-bit floats with a scale for the tensor, for each row or for each tile."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published.layer import (
    FLOATS,
    Codes,
    Entries,
    Layer,
    Parts,
    layers_with,
    read_bytes,
    read_floats,
)
from packmul.checkpoints.published.settings import Settings

FORMATS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2"}
_SCALES = (*FLOATS, "U8", "F8_E8M0")
_USUAL_TILE = (128, 128)
_WEIGHTS = ("weight", "gate_up_proj", "down_proj")
# Despite its name, the first multiplies too.
_SUFFIXES = ("_scale_inv", "_scale")
MARKS = tuple(weight + suffix for weight in _WEIGHTS for suffix in _SUFFIXES)


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    is_tiled = settings.get("weight_block_size") is not None
    tile = settings.sizes("weight_block_size", 2) if is_tiled else _USUAL_TILE
    for weight in _WEIGHTS:
        roles = [weight + suffix for suffix in _SUFFIXES]
        for parts in layers_with(entries, weight, *roles):
            scale = next((role for role in roles if role in parts), None)
            # Without settings, 8-bit floats that have no scale are a plain cast.
            if scale is not None or (settings.values and parts.witness.kind.startswith("F8")):
                yield layer(parts, scale or roles[0], tile, weight)


def layer(
    parts: Parts,
    scale_role: str,
    tile: tuple[int, ...] | None = None,
    role: str = "weight",
    format: str | None = None,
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
        factors = read_floats(scales).reshape(prod(stack), divided_up(rows, height), -1)
        by_row = factors[:, np.arange(rows) // height].reshape(prod(stack) * rows, -1)
        kind = scales.kind if scales.kind in FLOATS else "F32"
        options = {} if is_mx else _options(width, columns)
        return Codes(read_bytes(codes).reshape(-1, columns), by_row, kind, options)

    return parts.layer("mxfp8" if is_mx else format, codes.shape, unpack, role)


def _options(width: int, columns: int) -> dict[str, Any]:
    """One scale is repeated for each row, so that weights with different ones can be stacked."""
    if width >= columns:
        return {"scaling": "row"}
    return {"scaling": "block"} if width == _USUAL_TILE[1] else {"group_size": width}
