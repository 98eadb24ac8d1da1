"""Packed weights with the codes and scales of training's quantizer."""

import torch
from torch import Tensor

from packmul._native import Error, Format
from packmul.blocks import from_blocks
from packmul.codes import from_codes
from packmul.operands import Operand, quantize_operand
from packmul.operands.schemes import SCALE_RULES, SCHEMES, scheme_of
from packmul.tensor import PackedTensor

_FP8_FORMATS = {"e4m3": "fp8", "e5m2": "fp8_e5m2"}
_GGML_BLOCKS = {"mxfp4": 32, "nvfp4": 64}
# The packed kernels need room to sum before they apply the activations' scale.
_TOO_LARGE = 2.0**100


def pack(matrix: Tensor, format: str, scale_rule: str, seed: int | None = None) -> PackedTensor:
    """The matrix's copy with blocks along each row, in a training format."""
    _check_range(matrix)
    copy, _ = quantize_operand(matrix, format, scale_rule=scale_rule, seed=seed)
    assert copy is not None
    scheme, dtype = scheme_of(format), matrix.dtype
    if scheme.element == "e2m1":
        return _as_fp4(copy, format, dtype)
    if scheme.scaling == "mx":
        return from_codes(copy.codes, format, _float_scales(copy), dtype=dtype)
    base_name = _FP8_FORMATS[scheme.element]
    return from_codes(copy.codes, base_name, copy.scales, dtype=dtype, scaling=scheme.scaling)


def pack_by_rule(
    matrix: Tensor, info: Format, scale_rule: str | None, seed: int | None
) -> PackedTensor:
    """For `quantize`, whose result must have the very format that was asked for."""
    is_fp8 = info.base_name in _FP8_FORMATS.values()
    format = f"{info.base_name}_{info.scaling}" if is_fp8 else info.name
    if format not in SCHEMES or (is_fp8 and info.scale_type != "f32"):
        raise Error(
            "quantize: scale_rule and seed are for the MX formats, nvfp4, and fp8 with a float32 "
            f"scale for each row, tensor or block, not for {info.name}."
        )
    rules = SCALE_RULES if SCHEMES[format].scaling == "mx" else ("nearest",)
    if scale_rule not in (None, *rules):
        choices = " or ".join(map(repr, rules))
        raise Error(f"quantize: the scale_rule of {info.name} is {choices}, not {scale_rule!r}.")
    if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
        raise Error(f"quantize: the seed is an integer, not {seed!r}.")
    if matrix.shape[1] % info.block_values:
        raise Error(
            f"quantize: {info.name} stores rows in blocks of {info.block_values} values, but the "
            f"weight's have {matrix.shape[1]}. mxfp6 and mxfp8 take any length."
        )
    rule = "ceil" if scale_rule == "ceil" else "floor"
    return pack(matrix, format, rule, None if seed is None else int(seed))


def _check_range(matrix: Tensor) -> None:
    if not matrix.numel() or all(abs(float(end)) < _TOO_LARGE for end in matrix.aminmax()):
        return
    row, column = (~(matrix.float().abs() < _TOO_LARGE)).nonzero()[0].tolist()
    raise Error(
        f"quantize: the weight holds {float(matrix[row, column]):g} at row {row}, column {column}. "
        "Values must be finite and below 2^100."
    )


def _float_scales(copy: Operand) -> Tensor:
    is_exponent = copy.scales.dtype == torch.uint8
    return (copy.scales.view(torch.float8_e8m0fnu) if is_exponent else copy.scales).float()


def _as_fp4(copy: Operand, format: str, dtype: torch.dtype) -> PackedTensor:
    rows, columns = copy.shape
    codes = torch.stack((copy.codes & 15, copy.codes >> 4), -1).flatten(1)[:, :columns]
    factor = 1.0 if copy.tensor_scale is None else float(copy.tensor_scale)
    block, group = _GGML_BLOCKS[format], copy.block[1]
    if columns % block == 0:
        # ggml's block: its scales, then each group with its two halves in the nibbles of a byte.
        count = rows * columns // block
        halves = codes.reshape(count, block // group, 2, group // 2)
        scales = copy.scales.view(torch.uint8).view(count, block // group)
        blocks = torch.cat((scales, (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)), 1)
        return from_blocks(blocks, format, copy.shape, dtype, factor)
    # ggml's formats need whole blocks. These wider ones take any row, and have every E2M1 value.
    if format == "mxfp4":
        return from_codes(codes << 2, "mxfp6", _float_scales(copy), dtype=dtype)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
    wide = torch.cat((levels, -levels))[codes.int()].to(torch.float8_e4m3fn)
    packed = from_codes(wide, "fp8", _float_scales(copy).half(), dtype=dtype, group_size=group)
    return packed.scaled(factor)
