"""Quantizing, decoding and multiplying operands in plain PyTorch, on any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul._base.internals import DisableAutocast
from packmul._storage.tensor_scales import NVFP4_LARGEST
from packmul.operands.operand import Copy, Factors, Operand
from packmul.operands.schemes import ELEMENTS, Element

_LOW_WORD = 0xFFFFFFFF
_NVFP4_SCALES = 2.0 ** ELEMENTS["e4m3"].min_exponent, ELEMENTS["e4m3"].largest
_SMALLEST_NORMAL = 2.0**-126


def quantize(
    values: Tensor, copies: Sequence[Copy], rule: str, seed: Tensor | None, first_row: int
) -> None:
    values = values.float().contiguous()
    noise = None if seed is None else _uniform(seed, first_row, values.shape, values.device)
    for copy, least_amax in copies:
        copy.codes.copy_(_encode(_scaled(values, copy, rule, least_amax), copy.element, noise))


def _scaled(values: Tensor, copy: Operand, rule: str, least_amax: Tensor | None) -> Tensor:
    """Fills in the copy's scales, and divides the values by them."""
    element, tensor_scale = ELEMENTS[copy.element], copy.tensor_scale
    blocks = _as_blocks(values, copy.block)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if least_amax is not None:
        amax = torch.maximum(amax, least_amax[:, None, :, None])
    is_finite = amax.isfinite()
    if copy.scales.dtype == torch.uint8:
        exponents = _exponents(amax, element, rule)
        scales = torch.where(is_finite, exponents + 127, 255).to(torch.uint8)
        scaled = blocks * _power_of_two(-exponents)
    elif tensor_scale is not None:
        wanted = (_divided(amax, element.largest) / tensor_scale).clamp(*_NVFP4_SCALES)
        scales = torch.where(is_finite, wanted, torch.nan).to(torch.float8_e4m3fn)
        scaled = blocks * (1 / tensor_scale / scales.float())
    else:
        wanted = _divided(amax, element.largest).clamp(min=_SMALLEST_NORMAL)
        scales = torch.where(is_finite, wanted, torch.nan)
        scaled = blocks / scales
    copy.scales.copy_(scales[:, 0, :, 0])
    return _as_matrix(torch.where(is_finite, scaled, 0), *copy.shape)


def finite_amax(values: Tensor) -> Tensor:
    finite = values.float().abs().nan_to_num(0, 0)
    return finite.amax() if finite.numel() else finite.new_zeros(())


def nvfp4_tensor_scale(amax: Tensor, least_amax: Tensor | None) -> Tensor:
    """`amax` is of the finite values, so that NaN and Inf spoil only their own blocks."""
    if least_amax is not None:
        amax = torch.maximum(amax, least_amax.reshape(()))
    # The floor keeps the reciprocal of the two scales' product finite.
    return _divided(amax, NVFP4_LARGEST).clamp(min=_SMALLEST_NORMAL / _NVFP4_SCALES[0])


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    codes, scales = operand.codes, operand.scales
    if operand.element == "e2m1":
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)[:, : operand.shape[1]]
    if scales.dtype == torch.uint8:
        factors = torch.where(scales == 255, torch.nan, _power_of_two(scales.int() - 127))
    else:
        factors = scales.float()
    values = _as_blocks(_decode(codes, operand.element), operand.block) * factors[:, None, :, None]
    if operand.tensor_scale is not None:
        values *= operand.tensor_scale
    return _as_matrix(values, *operand.shape).to(dtype)


def multiply(
    factors: Factors,
    bias: Tensor | None,
    dtype: torch.dtype,
    decode: Callable[[Operand, torch.dtype], Tensor] = dequantize,
) -> Tensor:
    a, b = (
        decode(it, torch.float32) if isinstance(it, Operand) else it.float()
        for it in (factors.a, factors.b)
    )
    with DisableAutocast():
        product = torch.mm(*factors.oriented(a, b))
    return (product if bias is None else product.add_(bias)).to(dtype)


def _divided(values: Tensor, divisor: float) -> Tensor:
    """On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds twice."""
    return values / values.new_full((), divisor)


def _as_blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    (rows, columns), (height, width) = values.shape, block
    if rows % height or columns % width:
        padded = values.new_zeros(rows + -rows % height, columns + -columns % width)
        padded[:rows, :columns] = values
        values = padded
    return values.reshape(values.shape[0] // height, height, values.shape[1] // width, width)


def _as_matrix(blocks: Tensor, rows: int, columns: int) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()


def _exponents(amax: Tensor, element: Element, scale_rule: str) -> Tensor:
    if scale_rule == "floor":
        return (_floor_log2(amax) - element.max_exponent).clamp(-127, 127)
    ratio = _divided(amax, element.largest)
    exponents = _floor_log2(ratio)
    return (exponents + (ratio > _power_of_two(exponents))).clamp(-127, 127)


def _floor_log2(magnitudes: Tensor) -> Tensor:
    return (magnitudes.view(torch.int32) >> 23) - 127


def _power_of_two(exponents: Tensor) -> Tensor:
    """From 2^-127, which is subnormal."""
    return ((exponents + 127) << 23).clamp(min=1 << 22).view(torch.float32)


def _encode(scaled: Tensor, name: str, noise: Tensor | None) -> Tensor:
    element = ELEMENTS[name]
    magnitudes = scaled.abs().clamp(max=element.largest)
    exponents = _floor_log2(magnitudes).clamp(min=element.min_exponent)
    steps = magnitudes * _power_of_two(element.mantissa_bits - exponents)
    steps = steps.round() if noise is None else steps.floor() + (noise < steps.frac())
    # A mantissa that rounds up to 2 carries into the exponent.
    codes = (((exponents - element.min_exponent) << element.mantissa_bits) + steps.int()).byte()
    if name == "int8":
        return torch.where(scaled < 0, 0 - codes, codes)
    codes |= scaled.signbit().byte() << (element.bits - 1)
    if name != "e2m1":
        return codes
    codes = pad(codes, (0, codes.shape[1] % 2))
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def _decode(codes: Tensor, name: str) -> Tensor:
    if name == "int8":
        return codes.view(torch.int8).float() / 64
    element = ELEMENTS[name]
    if element.bits == 8:
        return codes.view(torch.float8_e4m3fn if name == "e4m3" else torch.float8_e5m2).float()
    every = torch.arange(256, dtype=torch.int32, device=codes.device)
    sign_bit = 1 << (element.bits - 1)
    binade = (((every % sign_bit) >> element.mantissa_bits) - 1).clamp(min=0)
    steps = every % sign_bit - (binade << element.mantissa_bits)
    table = steps * _power_of_two(binade + element.min_exponent - element.mantissa_bits)
    return torch.where(every & sign_bit != 0, -table, table)[codes.int()]


def _uniform(seed: Tensor, first_row: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Numbers in [0, 1) that depend only on the seed and on the place in the whole matrix."""
    seed, (rows, columns) = seed.to(device), shape
    key = _mixed(_mixed(seed >> 32) + (seed & _LOW_WORD))
    of_rows = _mixed(key + _mixed(torch.arange(first_row, first_row + rows, device=device)))
    of_columns = _mixed(_mixed(key) + torch.arange(columns, device=device))
    return (_mixed(of_rows[:, None] + of_columns) >> 8).float() * 2.0**-24


def _mixed(words: Tensor) -> Tensor:
    """A hash of the low 32 bits, whose products stay inside int64."""
    words = words & _LOW_WORD
    words = (words ^ words >> 16) * 0x21F0AAAD & _LOW_WORD
    words = (words ^ words >> 15) * 0x735A2D97 & _LOW_WORD
    return words ^ words >> 15
