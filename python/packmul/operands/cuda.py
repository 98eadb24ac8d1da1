"""What `kernels` does for operands on the CPU, on a GPU. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from packmul._base.internals import DisableAutocast
from packmul._base.tensors import native_matrix
from packmul.devices import cuda
from packmul.devices.arithmetic import has_quick_bfloat16
from packmul.devices.cuda.card import Card
from packmul.devices.cuda.trial import passes
from packmul.operands import emulation, kernels
from packmul.operands.kernels import address, contiguous, in_rows, native_operand
from packmul.operands.operand import Copy, Factors, Matrix, Operand
from packmul.operands.schemes import SCHEMES

_SHORT_BLOCKS = [1, 16], [1, 32]


class CudaOperands:
    def __init__(self, card: Card) -> None:
        self.card, self.kernels = card, card.kernels

    def finite_amax(self, values: Tensor) -> Tensor:
        values, amax = in_rows(values), values.new_zeros((), dtype=torch.float32)
        self._raise_amax(values, values.shape, amax, only_finite=True)
        return amax

    def quantize(
        self, values: Tensor, copies: Sequence[Copy], rule: str, seed: Tensor | None, first_row: int
    ) -> None:
        values = in_rows(values)
        seeds = (int(seed), 0) if seed is not None and seed.is_cpu else (None, address(seed))
        for copy, least in copies:
            amax = None if least is None else least.contiguous()
            if sorted(copy.block) not in _SHORT_BLOCKS:
                amax = torch.zeros_like(copy.scales) if amax is None else amax.abs()
                self._raise_amax(values, copy.block, amax, only_finite=False)
            target = native_operand(copy, reads_scale=False), address(copy.tensor_scale)
            options = address(amax), rule == "ceil", *seeds, first_row
            self.card.launch(
                self.kernels.quantize_operand, native_matrix(values), *target, *options
            )

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        operand = contiguous(operand)
        scale = None if operand.tensor_scale is None else operand.tensor_scale.float()
        source = native_operand(operand, reads_scale=False), address(scale)
        values = operand.codes.new_empty(operand.shape, dtype=dtype)
        self.card.launch(self.kernels.dequantize_operand, *source, native_matrix(values))
        return values

    def multiply(self, factors: Factors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        product = self.on_tensor_cores(factors) if has_quick_bfloat16(self.card.device) else None
        if product is None:
            return emulation.multiply(factors, bias, dtype, self.dequantize)
        return (product if bias is None else product.add_(bias)).to(dtype)

    def on_tensor_cores(self, factors: Factors) -> Tensor | None:
        """The product in float32, or None if bfloat16 would round a factor."""
        if not (
            _fits(factors.a, not factors.transpose_a) and _fits(factors.b, factors.transpose_b)
        ):
            return None
        (a, of_rows), (b, of_columns) = self._split(factors.a), self._split(factors.b)
        with DisableAutocast():
            product = torch.mm(*factors.oriented(a, b), out_dtype=torch.float32)
        for scales, shape in ((of_rows, (-1, 1)), (of_columns, (1, -1))):
            if scales is not None:
                product *= scales.reshape(shape)
        return product

    def _split(self, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
        """Exact values in bfloat16, and what still multiplies their sums."""
        if not isinstance(matrix, Operand):
            return matrix, None
        rest, matrix = matrix.tensor_scale, replace(matrix, tensor_scale=None)
        if matrix.scales.dtype == torch.float32:
            rest = matrix.scales
            matrix = replace(matrix, scales=rest.new_ones(1, 1), block=matrix.shape)
        return self.dequantize(matrix, torch.bfloat16), rest

    def _raise_amax(
        self, values: Tensor, block: Sequence[int], amax: Tensor, only_finite: bool
    ) -> None:
        launch, kernel = self.card.launch, self.kernels.raise_amaxes
        launch(kernel, native_matrix(values), *block, only_finite, amax.data_ptr())


def _fits(matrix: Matrix, sums_columns: bool) -> bool:
    """Float32 scales must multiply the sums, so they may not change along one."""
    if 0 in matrix.shape:
        return False
    if not isinstance(matrix, Operand):
        return matrix.dtype == torch.bfloat16
    if matrix.scales.dtype != torch.float32:
        return matrix.scales.dtype == torch.uint8 or matrix.element == "e2m1"
    order = 1 if sums_columns else -1
    (rows, columns), (height, width) = matrix.shape[::order], matrix.block[::order]
    return matrix.tensor_scale is None and width >= columns and (height == 1 or height >= rows)


@cache
def kernels_for(device: torch.device) -> CudaOperands | None:
    if (card := cuda.card_of(device)) is None:
        return None
    found = CudaOperands(card)
    return found if passes(card, "training's operands", lambda: _try_formats(found)) else None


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
    scheme, results = SCHEMES[format], []
    shared = [engine.finite_amax(values) / 2048] if scheme.scaling == "nvfp4" else []
    for along_rows, seed in ((True, None), (False, torch.tensor(7, device="cpu"))):
        parts = [it.zero_() for it in scheme.empty_parts(values, along_rows)]
        copy = scheme.operand(parts + shared, values.shape, along_rows)
        engine.quantize(values, [(copy, None)], "floor", seed, 0)
        results.append(engine.dequantize(copy, torch.float32))
    return torch.cat(results)
