"""PyTorch's int4, int8 and FP8 products on CUDA.

Each is the bare product: it adds no bias, and 8-bit activations are rounded before the timing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

import packmul
from packmul.bench.grid import Grid
from packmul.bench.int4_peers import scales_and_zeros
from packmul.bench.timing import Contender

_INT4_GROUP = 128
_INT4_INNER_TILES = 8
# From here on decoding for a dense product is several times as fast as the int4 kernel.
_MOST_INT4_ROWS = 512
_FEWEST_INT8_ROWS = 17
_OLDEST_FP8_CARD = 8, 9


class CudaPeers:
    def __init__(self, grid: Grid) -> None:
        outputs, inputs = grid.shape
        is_cuda = grid.machine.device.startswith("cuda") and not torch.version.hip
        self._capability = 0, 0
        if is_cuda and outputs % 16 == 0 and inputs % _INT4_GROUP == 0:
            self._capability = torch.cuda.get_device_capability(grid.machine.device)
            self._int4 = grid.packed(f"int4_g{_INT4_GROUP}")
            self._int8 = grid.drawn("int8", _in_int8(grid.distinct))
            self._fp8 = grid.drawn("fp8", _in_fp8(grid.distinct))

    def contenders(self, x: Tensor) -> Iterator[Contender]:
        """Those that this card and shape allow."""
        if self._capability[0] >= 8 and len(x) <= _MOST_INT4_ROWS:
            yield self._int4.product("pytorch int4", x, _int4_mm, lambda: self._prepack(x.device))
        if self._capability[0] >= 8 and len(x) >= _FEWEST_INT8_ROWS:
            yield self._int8.product("pytorch int8", _in_int8(x), _int8_mm)
        if self._capability >= _OLDEST_FP8_CARD:
            one = torch.ones((), device=x.device)

            def multiply(x: Tensor, weight: Tensor) -> Tensor:
                return torch._scaled_mm(
                    x, weight.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
                )

            yield self._fp8.product("pytorch fp8", _in_fp8(x), multiply)

    def _prepack(self, device: torch.device) -> tuple[Tensor, Tensor]:
        few, order = self._int4.distinct, self._int4.order
        codes = packmul.to_codes(few)[0].to(device, torch.uint8)
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2])[order]
        grids = scales_and_zeros(few)[:, order].bfloat16().contiguous()
        return torch._convert_weight_to_int4pack(pairs, _INT4_INNER_TILES), grids.to(device)


def _int4_mm(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
    return torch._weight_int4pack_mm(x, weight[0], _INT4_GROUP, weight[1])


def _int8_mm(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight.t())


def _in_int8(values: Tensor) -> Tensor:
    return (values.float() * (127 / values.abs().max().float())).round().to(torch.int8)


def _in_fp8(values: Tensor) -> Tensor:
    return (values.float() / values.float().std()).to(torch.float8_e4m3fn)
