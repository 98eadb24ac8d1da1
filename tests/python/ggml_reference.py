"""Outside decoders and quantizers: the gguf package's, and libggml's where it has none."""

import ctypes

import gguf
import numpy as np

import packmul
from packmul.bench import ggml

GGML_FORMATS = [
    it.name
    for it in map(packmul.format_info, packmul.formats())
    if not (it.has_row_scales or it.is_grouped)
]
ONLY_IN_LIBGGML = ("q1_0", "q2_0")


def libggml_decode(blocks, fmt):
    info = packmul.format_info(fmt)
    blocks = np.ascontiguousarray(blocks)
    values = np.empty(blocks.size // info.block_bytes * info.block_values, np.float32)
    decode_row = getattr(ggml.load(), f"dequantize_row_{fmt.replace('_k', '_K')}")
    decode_row.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    decode_row(blocks.ctypes.data, values.ctypes.data, values.size)
    return values.reshape(*blocks.shape[:-1], -1)


def decode(blocks, fmt):
    if fmt in ONLY_IN_LIBGGML:
        return libggml_decode(blocks, fmt)
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[fmt.upper()])
