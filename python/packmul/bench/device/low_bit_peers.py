"""PyTorch's int4, int8 and FP8 products on CUDA.

Each is the bare product: it adds no bias, and 8-bit activations are rounded before the timing.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

import packmul
from packmul.bench.device.weights import Entry, OnDevice

_INT4_GROUP = 128
_INT4_INNER_TILES = 8
# From here on decoding for a dense product is several times as fast as the int4 kernel.
_MOST_INT4_ROWS = 512
_FEWEST_INT8_ROWS = 17
_OLDEST_FP8_CARD = 8, 9


class LowBitPeers:
    def __init__(self, source: OnDevice) -> None:
        self._source = source

    def entries(self, x: Tensor) -> dict[str, Entry]:
        """Those that this card and shape allow."""
        outputs, inputs = self._source.shape
        if not x.is_cuda or torch.version.hip or outputs % 16 or inputs % _INT4_GROUP:
            return {}
        capability = torch.cuda.get_device_capability(x.device)
        makers: dict[str, tuple[bool, Callable[[Tensor], Entry]]] = {
            "int4": (capability[0] >= 8 and len(x) <= _MOST_INT4_ROWS, self._int4),
            "int8": (capability[0] >= 8 and len(x) >= _FEWEST_INT8_ROWS, self._int8),
            "fp8": (capability >= _OLDEST_FP8_CARD, self._fp8),
        }
        return {name: make(x) for name, (is_possible, make) in makers.items() if is_possible}

    def _int4(self, x: Tensor) -> Entry:
        def multiply(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
            return torch._weight_int4pack_mm(x, weight[0], _INT4_GROUP, weight[1])

        return self._source.entry("PyTorch int4", multiply, x, *self._int4_weights)

    def _int8(self, x: Tensor) -> Entry:
        def multiply(x: Tensor, weight: Tensor) -> Tensor:
            return torch._int_mm(x, weight.t())

        return self._source.entry("PyTorch int8", multiply, _in_int8(x), *self._int8_weights)

    def _fp8(self, x: Tensor) -> Entry:
        one = torch.ones((), device=x.device)

        def multiply(x: Tensor, weight: Tensor) -> Tensor:
            return torch._scaled_mm(
                x, weight.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )

        return self._source.entry("PyTorch fp8", multiply, _in_fp8(x), *self._fp8_weights)

    @cached_property
    def _int4_weights(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        source = self._source
        few = packmul.quantize(source.few, f"int4_g{_INT4_GROUP}")
        codes, scales, zero_points = packmul.to_codes(few)
        assert zero_points is not None
        codes = codes.to(torch.uint8)
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2])[source.order].to(source.device)
        packed = torch._convert_weight_to_int4pack(pairs, _INT4_INNER_TILES)
        grids = torch.stack([scales.float(), (8 - zero_points.float()) * scales.float()], -1)
        grids = grids[source.order].transpose(0, 1).bfloat16().contiguous()
        copies = source.copies(packed)
        return [(it, grids.to(source.device)) for it in copies], few.dequantize()

    @cached_property
    def _int8_weights(self) -> tuple[list[Tensor], Tensor]:
        return self._source.repeated(few := _in_int8(self._source.few)), few

    @cached_property
    def _fp8_weights(self) -> tuple[list[Tensor], Tensor]:
        return self._source.repeated(few := _in_fp8(self._source.few)), few


def _in_int8(values: Tensor) -> Tensor:
    return (values.float() * (127 / values.abs().max().float())).round().to(torch.int8)


def _in_fp8(values: Tensor) -> Tensor:
    return (values.float() / values.float().std()).to(torch.float8_e4m3fn)
