"""A published checkpoint's tensors. A quantized layer is packed when it is asked for."""

from math import prod
from typing import cast

import torch
from torch import Tensor

from packmul._base.errors import prefixed
from packmul._base.tensors import FLOAT_FORMATS
from packmul.blocks import from_blocks
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.layer import Blocks, Codes, Layer
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.codes import from_codes
from packmul.tensor import PackedTensor

_DTYPES = {name.upper(): dtype for dtype, name in FLOAT_FORMATS.items()}


class PublishedCheckpoint(SafetensorsCheckpoint):
    _header: PublishedHeader

    def __init__(self, header: PublishedHeader, dtype: torch.dtype | None = None) -> None:
        configured = (it for it in _DTYPES.values() if str(it) == f"torch.{header.dtype_name}")
        self._compute_type = dtype or next(configured, torch.float32)
        super().__init__(header, self._compute_type)
        #: Its `quant_method`, or "ComfyUI".
        self.scheme = header.scheme
        self.transposes_conv1d = header.transposes_conv1d
        #: The names of the static scales for activations and caches, which nothing here uses.
        self.set_aside = tuple(header.set_aside)

    def is_quantized(self, name: str) -> bool:
        return name in self._header.layers

    def __getitem__(self, name: str) -> Tensor:
        self._readable(name)
        return self._make(name) if self.is_quantized(name) else super().__getitem__(name)

    def _make(self, name: str) -> Tensor:
        if not self.is_quantized(name):
            return super()._make(name)
        layer = self._header.layers[name]
        unpacked = layer.unpack()
        with prefixed(f"{layer.parts[0].where} cannot be packed: "):
            weight = _as_weight(_packed(unpacked, layer.format, self._compute_type), layer)
            if layer.input_scale is None:
                return weight
            factors = torch.from_numpy(layer.input_scale.read_floats()).flatten()
            return cast(PackedTensor, weight).with_input_scale(1 / factors)

    def _stored_bytes(self, name: str) -> int:
        if self.is_quantized(name):
            raise self._error(name, "is stored in several parts. Read it, and take its blocks.")
        return super()._stored_bytes(name)


def _packed(unpacked: Codes | Blocks, format: str, dtype: torch.dtype) -> Tensor:
    if isinstance(unpacked, Blocks):
        return from_blocks(unpacked.blocks, format, unpacked.shape, dtype, unpacked.scale)
    codes = torch.from_numpy(unpacked.codes)
    scales = torch.from_numpy(unpacked.scales).to(_DTYPES[unpacked.scale_kind])
    zeros = None if unpacked.zero_points is None else torch.from_numpy(unpacked.zero_points)
    weight = from_codes(codes, format, scales, zeros, dtype=dtype, **unpacked.options)
    if unpacked.order is None:
        return weight
    return weight.with_input_order(torch.from_numpy(unpacked.order))


def _as_weight(packed: Tensor, layer: Layer) -> Tensor:
    if layer.is_transposed:
        return packed.mT
    if packed.shape == layer.shape:
        return packed
    return packed.view(-1)[: prod(layer.shape)].view(layer.shape)
