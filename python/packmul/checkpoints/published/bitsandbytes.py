"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, and int8 with a scale a row."""

from collections.abc import Callable, Iterator
from math import lcm, prod

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published import unpacking
from packmul.checkpoints.published.layer import Codes, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS, Floats

_STATES = {f"weight.quant_state.bitsandbytes__{it}": it for it in ("nf4", "fp4")}
MARKS = (*_STATES, "weight.absmax", "SCB")

# To tell a file with a table of its own. The kernels have the exact values.
_NF4 = (-1, -0.696, -0.525, -0.395, -0.284, -0.185, -0.091, 0)
_NF4_POSITIVE = (0.08, 0.161, 0.246, 0.338, 0.441, 0.563, 0.723, 1)
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_TABLES = {"nf4": np.array(_NF4 + _NF4_POSITIVE), "fp4": np.concatenate([_FP4, -_FP4])}
_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    for parts in entries.layers_with(*MARKS, "weight.quant_map", "weight_format"):
        is_int8 = "SCB" in parts or "weight_format" in parts
        yield _int8_layer(parts) if is_int8 else _four_bit_layer(parts)


def _int8_layer(parts: Parts) -> Layer:
    codes = parts.take("weight", ["I8"], (None, None))
    largest = parts.take("SCB", FLOATS, codes.shape[:1])
    if (layout := parts.optional("weight_format")) and layout.read_bytes().any():
        raise Error(f"{layout.where} names a GPU's tiled layout, and packmul reads only rows")
    return parts.layer(
        "int8",
        codes.shape,
        lambda: unpacking.scaled_rows(codes.read_bytes(), largest.read_floats() / np.float32(127)),
    )


def _four_bit_layer(parts: Parts) -> Layer:
    codes = parts.take("weight")
    role = next((it for it in _STATES if it in parts), next(iter(_STATES)))
    state, table = parts.settings(role), parts.take("weight.quant_map", FLOATS, (16,))
    shape, block = state.sizes("shape"), state.choice("blocksize", among=_BLOCK_SIZES)
    values = prod(shape)
    if codes.nbytes != divided_up(values, 2):
        raise Error(
            f"{codes.where} has {codes.nbytes} bytes, and the shape {list(shape)} needs "
            f"{divided_up(values, 2)}"
        )
    read_scales = _scale_reader(parts, state, divided_up(values, block))

    def unpack() -> Codes:
        if not np.allclose(table.read_floats(), _TABLES[_STATES[role]], atol=0.004):
            raise Error(f"{table.where} is not the table of {_STATES[role]}")
        # Blocks may span the weight's rows, but not these.
        columns = lcm(shape[-1], block)
        rows = divided_up(values, columns)
        pairs, scales = codes.read_bytes().reshape(-1), read_scales()
        flat = np.zeros(rows * columns, np.uint8)
        for slab in unpacking.slabs(len(pairs), 2):
            even_first = (pairs[slab] >> 4 | pairs[slab] << 4).view(np.uint8)
            flat[2 * slab.start :][: 2 * len(even_first)] = unpacking.nibbles(even_first)
        scales = np.pad(scales, (0, rows * columns // block - len(scales)))
        matrix = flat.reshape(rows, columns)
        return Codes(matrix, scales.reshape(rows, -1), "F32", {"group_size": block})

    return parts.layer(_FORMATS[_STATES[role]], shape, unpack)


def _scale_reader(parts: Parts, state: Settings, blocks: int) -> Callable[[], Floats]:
    if state.get("nested_blocksize") is None:
        return parts.take("weight.absmax", FLOATS, (blocks,)).read_floats
    length = state.choice("nested_blocksize", among=_BLOCK_SIZES)
    offset = state.get("nested_offset")
    if type(offset) not in (int, float):
        raise state.refusal(("nested_offset",), "it must be a number")
    codes = parts.take("weight.absmax", ["U8"], (blocks,))
    table = parts.take("weight.nested_quant_map", FLOATS, (256,))
    scales = parts.take("weight.nested_absmax", FLOATS, (divided_up(blocks, length),))

    def read() -> Floats:
        factors = scales.read_floats().repeat(length)[:blocks]
        return table.read_floats()[codes.read_bytes()] * factors + np.float32(offset)

    return read
