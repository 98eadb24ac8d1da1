"""E2M1 codes with the even one in a byte's low half, as ggml's blocks of mxfp4 and nvfp4."""

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published import fields
from packmul.checkpoints.published.layer import Blocks
from packmul.checkpoints.safetensors.table import Bytes, Entry

_E8M0_NAN = 255
_E4M3_NAN = 127  # Higher bytes are negative.
_GROUPS_IN_NVFP4_BLOCK = 4


def mxfp4(codes: Entry, scales: Entry) -> Blocks:
    exponents = scales.read_bytes().reshape(-1)
    if exponents.max() == _E8M0_NAN:
        raise Error(f"{scales.where} holds NaN")
    blocks = np.empty((len(exponents), 17), np.uint8)
    blocks[:, 0] = exponents
    blocks[:, 1:] = _split_halves(codes.read_bytes().reshape(-1, 16))
    return Blocks(blocks, (*scales.shape[:-1], 32 * scales.shape[-1]))


def nvfp4(codes: Entry, scales: Entry, factor: float) -> Blocks:
    factors, pairs = scales.read_bytes(), codes.read_bytes()
    if factors.max() >= _E4M3_NAN:
        raise Error(f"{scales.where} holds NaN or a negative scale")
    rows, groups = factors.shape
    if rows * groups % _GROUPS_IN_NVFP4_BLOCK:
        padding = divided_up(rows, _GROUPS_IN_NVFP4_BLOCK) * _GROUPS_IN_NVFP4_BLOCK - rows
        factors, pairs = (np.pad(it, ((0, padding), (0, 0))) for it in (factors, pairs))
    halves = _split_halves(pairs.reshape(-1, 8))
    blocks = np.hstack([factors.reshape(-1, 4), halves.reshape(-1, 32)])
    return Blocks(blocks, (len(factors), 16 * groups), factor)


def _split_halves(groups: Bytes) -> Bytes:
    """In place. ggml has a group's first half in the low nibbles, and its second in the high."""
    words = groups.view("<u8")
    for slab in fields.slabs(len(groups), 2 * groups.shape[1]):
        codes = fields.nibbles(groups[slab]).view("<u8")
        for word in range(half := words.shape[1]):
            words[slab, word] = codes[:, word] | codes[:, half + word] << np.uint64(4)
    return groups
