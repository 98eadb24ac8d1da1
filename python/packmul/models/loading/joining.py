"""Readies a checkpoint's separate weights, such as experts, to become one packed tensor."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from packmul import Error, PackedTensor, from_blocks, from_codes

_NVFP4_GROUP = 16
_E4M3_ONE = 0x38


def joinable(weights: Mapping[str, Tensor]) -> list[Tensor]:
    """The same values in one format, with one scale for the whole."""
    (first_name, first), *others = weights.items()
    for name, other in others:
        if _kind(other) != _kind(first):
            raise Error(
                f"the model holds {first_name!r} ({_kind(first)}) and {name!r} ({_kind(other)}) "
                "as one weight, so they need one format"
            )
    packed = [it for it in weights.values() if isinstance(it, PackedTensor)]
    orders = {None if it.input_order is None else it.input_order.numpy().tobytes() for it in packed}
    if len(orders) > 1:
        raise Error(
            "act-order gives each of these an order of its own, but the model holds them as one "
            "weight, which has only one"
        )
    if len({it.scale for it in packed}) > 1 and packed[0].format == "nvfp4":
        warnings.warn(
            "NVFP4 weights with different tensor scales, such as experts, are joined as fp8 in "
            "groups of 16. Their values stay, and they take 10 bits each in place of 4.5.",
            stacklevel=1,
        )
        return list(map(_with_float_scales, packed))
    return list(weights.values())


def _kind(weight: Tensor) -> str:
    return weight._storage.format.name if isinstance(weight, PackedTensor) else "in float"


def _with_float_scales(weight: PackedTensor) -> PackedTensor:
    """An nvfp4 block is four E4M3 scales and then its codes, all of which E4M3 holds exactly."""
    blocks = weight.to_blocks().reshape(-1, 36).clone()
    scales = blocks[:, :4].view(torch.float8_e4m3fn).float() * weight.scale
    blocks[:, :4] = _E4M3_ONE
    codes = from_blocks(blocks, "nvfp4", weight.shape).dequantize().to(torch.float8_e4m3fn)
    scales = scales.view(*weight.shape[:-1], -1)
    return from_codes(codes, "fp8", scales, dtype=weight.dtype, group_size=_NVFP4_GROUP)
