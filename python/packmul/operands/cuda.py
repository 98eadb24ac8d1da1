"""What `kernels` does for operands on the CPU, on a GPU. Nothing here waits for the device."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import native_matrix
from packmul.devices import cuda
from packmul.devices.cuda.card import Card
from packmul.devices.cuda.trial import passes
from packmul.operands import kernels
from packmul.operands.kernels import Copy, in_rows, native_operand
from packmul.operands.schemes import SCHEMES, code_columns

_SHORT_BLOCKS = [1, 16], [1, 32]


class CudaOperands:
    def __init__(self, card: Card) -> None:
        self.card, self.kernels = card, card.kernels

    def finite_peak(self, values: Tensor) -> Tensor:
        values, peak = in_rows(values), values.new_zeros((), dtype=torch.float32)
        self._raise_peaks(values, values.shape, peak, only_finite=True)
        return peak

    def quantize(
        self,
        values: Tensor,
        copies: Sequence[Copy],
        scale_rule: str,
        seed: Tensor | None,
        first_row: int,
    ) -> None:
        values = in_rows(values)
        seeds = (int(seed), 0) if seed is not None and seed.is_cpu else (None, _address(seed))
        for parts, element, sizes, amax in copies:
            peaks = None if amax is None else amax.contiguous()
            if sorted(sizes[2:]) not in _SHORT_BLOCKS:
                peaks = torch.zeros_like(parts[1]) if peaks is None else peaks.abs()
                self._raise_peaks(values, sizes[2:], peaks, only_finite=False)
            self.card.launch(
                self.kernels.quantize_operand,
                native_matrix(values),
                native_operand(parts[:2], element, sizes),
                _address(*parts[2:]),
                _address(peaks),
                scale_rule == "ceil",
                *seeds,
                first_row,
            )

    def dequantize(
        self, parts: list[Tensor], element: str, sizes: list[int], dtype: torch.dtype
    ) -> Tensor:
        parts = [part.contiguous() for part in parts[:2]] + [it.float() for it in parts[2:]]
        operand, scale = native_operand(parts[:2], element, sizes), _address(*parts[2:])
        values = parts[0].new_empty(sizes[:2], dtype=dtype)
        self.card.launch(self.kernels.dequantize_operand, operand, scale, native_matrix(values))
        return values

    def _raise_peaks(
        self, values: Tensor, block: Sequence[int], peaks: Tensor, only_finite: bool
    ) -> None:
        launch, kernel = self.card.launch, self.kernels.raise_peaks
        launch(kernel, native_matrix(values), *block, only_finite, peaks.data_ptr())


@cache
def kernels_for(device: torch.device) -> CudaOperands | None:
    if (card := cuda.card_of(device)) is None:
        return None
    found = CudaOperands(card)
    return found if passes(card, "training's operands", lambda: _try_formats(found)) else None


def _address(tensor: Tensor | None = None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _try_formats(gpu: CudaOperands) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)
    values = torch.randn(40, 136, generator=generator, dtype=torch.float32, device="cpu")
    for format in SCHEMES:
        ours = _round_trips(gpu, values.to(gpu.card.device), format)
        if not torch.equal(ours.cpu(), _round_trips(kernels, values, format)):
            return f"values in {format} differ from the CPU's"
    return None


def _round_trips(engine: Any, values: Tensor, format: str) -> Tensor:
    """Along rows to nearest, and down columns stochastically."""
    scheme, (rows, columns), results = SCHEMES[format], values.shape, []
    shared = [engine.finite_peak(values) / 2048] if scheme.scaling == "nvfp4" else []
    for along_rows, seed in ((True, None), (False, torch.tensor(7, device="cpu"))):
        codes = values.new_zeros(rows, code_columns(scheme.element, columns), dtype=torch.uint8)
        shape = scheme.scales_shape(rows, columns, along_rows)
        parts = [codes, values.new_zeros(shape, dtype=scheme.scale_dtype), *shared]
        sizes = [rows, columns, *scheme.block(rows, columns, along_rows)]
        engine.quantize(values, [(parts, scheme.element, sizes, None)], "floor", seed, 0)
        results.append(engine.dequantize(parts, scheme.element, sizes, torch.float32))
    return torch.cat(results)
