"""Turns a stored tensor into what takes a parameter's or a buffer's place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from packmul import PackedTensor, from_blocks, from_codes
from packmul._base.internals import ConvNd
from packmul._base.tensors import DTYPES, FLOAT_FORMATS
from packmul.models.layers import has_custom_forward
from packmul.models.slots import Slot

_HALF_TYPES = {torch.float16, torch.bfloat16}
_BYTE_FORMATS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}

# Of these only some convolutions have a fused kernel. Any other weight would be expanded on every
# call.
_DENSE_LAYERS = (
    ConvNd,
    nn.Bilinear,
    nn.EmbeddingBag,
    nn.LayerNorm,
    nn.RNNBase,
    nn.RNNCellBase,
    ParametrizationList,
)


def shapes_agree(stored: Sequence[int], needed: Sequence[int]) -> bool:
    """Writers drop and add dimensions of 1: [1, 256] may be stored as [256]."""
    return [size for size in stored if size != 1] == [size for size in needed if size != 1]


def fit(value: Tensor, slot: Slot) -> Tensor:
    """The value, which has the slot's shape, in the slot's dtype and on its device."""
    old = slot.parameter
    device = torch.device("cpu") if old.is_meta else old.device
    if _can_stay_packed(slot):
        if not isinstance(value, PackedTensor) and value.dtype in _HALF_TYPES - {old.dtype}:
            value = slot.from_matrix(_pack_halves(slot.as_rows(value)))
        elif value.dtype in _BYTE_FORMATS:
            value = slot.from_matrix(_pack_bytes(slot.as_rows(value)))
        if isinstance(value, PackedTensor):
            return nn.Parameter(value.to(device, old.dtype), requires_grad=False)

    if isinstance(value, PackedTensor):
        value = value.dequantize(old.dtype)
    # A part of a fused tensor would keep all of it alive.
    is_part = value.untyped_storage().nbytes() > value.nbytes
    value = value.contiguous().to(device, old.dtype, copy=is_part)
    return value if slot.is_buffer else nn.Parameter(value, old.requires_grad)


def _can_stay_packed(slot: Slot) -> bool:
    """Matrices and stacks of them can. A module may write to its buffers, so they cannot."""
    old, module = slot.parameter, slot.module
    if slot.is_buffer or old.dtype not in DTYPES:
        return False
    if isinstance(module, _DENSE_LAYERS):
        return slot.is_layer_weight and not has_custom_forward(module) and old.numel() > 1
    if isinstance(module, nn.Embedding) and module.max_norm is not None:
        return False
    return old.ndim in (2, 3) and old.numel() > old.shape[-1] > 1


def _pack_bytes(value: Tensor) -> PackedTensor:
    return from_codes(value, _BYTE_FORMATS[value.dtype], 1.0, scaling="row")


def _pack_halves(value: Tensor) -> PackedTensor:
    blocks = value.contiguous().view(torch.uint8)
    return from_blocks(blocks, FLOAT_FORMATS[value.dtype], value.shape)
