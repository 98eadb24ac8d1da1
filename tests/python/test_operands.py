"""Training's codes and scales against torchao and ml_dtypes, and their products against float64."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats import nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import packmul
from emulated_card import EmulatedCard
from packmul import operands
from packmul.operands.cuda import CudaOperands
from packmul.operands.schemes import SCHEMES
from packmul.training import Operand, multiply, quantize_operand

NUMPY_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
TORCHAO_TYPES = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}
TORCHAO_RULES = {"floor": ScaleCalculationMode.FLOOR, "ceil": ScaleCalculationMode.RCEIL}
FORMATS = [name for name in SCHEMES if not name.endswith("_row")]


@pytest.fixture(params=["kernels", "emulation", "cuda"])
def _on_each_path(request, monkeypatch):
    """The emulation is what other devices run. The CUDA kernels run on the host."""
    if request.param != "kernels":
        native = CudaOperands(EmulatedCard()) if request.param == "cuda" else operands.emulation
        monkeypatch.setattr(operands, "_kernels_for", lambda *_: native)


def varied(rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=generator)
    for shape in ((rows, 1), (1, columns)):
        values *= (torch.randn(shape, generator=generator) * 1.5).exp()
    return values


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def one_to_a_byte(operand):
    codes = operand.codes
    if operand.element == "e2m1":
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
    return codes[:, : operand.shape[1]].numpy()


def levels(element):
    """Every code's value, NaN and Inf too."""
    count = 2 ** ml_dtypes.finfo(NUMPY_TYPES[element]).bits
    return np.arange(count, dtype=np.uint8).view(NUMPY_TYPES[element]).astype(np.float32)


def edges(element):
    """Blocks of each level, each tie, their float32 neighbours and what saturates, at scale 1."""
    finite = np.unique(np.abs(levels(element)[np.isfinite(levels(element))]))
    ceiling = np.float32(2 ** np.floor(np.log2(finite[-1]) + 1))
    points = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, [(finite[-1] + ceiling) / 2]])
    around = [np.nextafter(points, np.float32(towards)) for towards in (0, np.inf)]
    points = np.concatenate([points, *around, [np.nextafter(ceiling, np.float32(0))]])
    blocks = np.resize(np.concatenate([points, -points]), (-(-2 * len(points) // 31), 31))
    return torch.from_numpy(np.pad(blocks, ((0, 0), (0, 1)), constant_values=finite[-1]))


def in_float64(matrix):
    """Decoded by ml_dtypes."""
    if not isinstance(matrix, Operand):
        return matrix.double()
    codes, scales = one_to_a_byte(matrix), matrix.scales
    if matrix.element == "int8":
        values = codes.view(np.int8) / 64
    else:
        values = levels(matrix.element)[codes].astype(np.float64)
    if scales.dtype == torch.uint8:
        factors = scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    else:
        factors = scales.double().numpy()
    rows, columns = (
        np.arange(n) // size for n, size in zip(matrix.shape, matrix.block, strict=True)
    )
    scale = 1 if matrix.tensor_scale is None else matrix.tensor_scale.item()
    return torch.from_numpy(values * factors[rows][:, columns] * scale)


def assert_same(operand, other):
    assert torch.equal(operand.codes, other.codes)
    assert torch.equal(bits(operand.scales), bits(other.scales))
    assert operand.tensor_scale == other.tensor_scale


def assert_near(product, expected):
    """In each row and each column, so that a large one cannot hide a small one's error."""
    for axis in (0, 1):
        errors = (product.double() - expected).norm(dim=axis)
        assert (errors <= 1e-5 * expected.norm(dim=axis)).all()


@pytest.mark.usefixtures("_on_each_path")
@pytest.mark.parametrize("rule", TORCHAO_RULES)
@pytest.mark.parametrize("fmt", TORCHAO_TYPES)
def test_mx_equals_torchao(fmt, rule):
    edge = edges(SCHEMES[fmt].element)
    every_bfloat = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    usual = every_bfloat[every_bfloat.isfinite() & (every_bfloat.abs() >= 2.0**-110)]
    cases = [varied(96, 160), varied(64, 64).bfloat16(), torch.zeros(32, 32), usual.view(-1, 32)]
    # torchao's float32 logarithm misses a maximum that is a last bit too large.
    edge = edge if rule == "floor" else edge.bfloat16()
    for values in [*cases, edge, edge * 2.0**-100, edge * 2.0**100]:
        scales, codes = to_mx(values, TORCHAO_TYPES[fmt], 32, TORCHAO_RULES[rule])
        ours, _ = quantize_operand(values, fmt, scale_rule=rule)
        assert torch.equal(ours.scales, bits(scales))
        assert torch.equal(ours.codes, bits(codes))
        _, down = quantize_operand(values.t(), fmt, along_columns=True, scale_rule=rule)
        assert torch.equal(down.scales.t(), ours.scales)
        assert np.array_equal(one_to_a_byte(down).T, one_to_a_byte(ours))


@pytest.mark.usefixtures("_on_each_path")
@pytest.mark.parametrize("exponent", [0, -127, 100])
@pytest.mark.parametrize("fmt", TORCHAO_TYPES)
def test_every_code_and_tie_equals_ml_dtypes(fmt, exponent):
    kind = NUMPY_TYPES[SCHEMES[fmt].element]
    values = (edges(SCHEMES[fmt].element).double() * 2.0**exponent).float()
    values = values[values.abs().amax(1).double() * 2.0**-exponent <= edges_top(kind)]
    ours, _ = quantize_operand(values, fmt)
    assert (ours.scales == 127 + exponent).all()
    largest = float(ml_dtypes.finfo(kind).max)
    scaled = (values.double() * 2.0**-exponent).clamp(-largest, largest).float().numpy()
    assert np.array_equal(one_to_a_byte(ours), scaled.astype(kind).view(np.uint8))
    assert len(np.unique(one_to_a_byte(ours))) == np.isfinite(levels(ours.element)).sum()


def edges_top(kind):
    """Making the values subnormal may round the last one up into the next binade."""
    return np.nextafter(2.0 ** ml_dtypes.finfo(kind).maxexp, 0)


@pytest.mark.usefixtures("_on_each_path")
@pytest.mark.parametrize("element", NUMPY_TYPES)
def test_every_code_decodes_under_every_scale(element):
    codes = torch.arange(len(levels(element)), dtype=torch.uint8).repeat(256, 1)
    shape = tuple(codes.shape)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if element == "e2m1" else codes
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    for scales in (every_byte, every_byte.view(torch.float8_e4m3fn)):
        operand = Operand(codes, scales, None, element, shape, (1, shape[1]))
        with np.errstate(invalid="ignore"):
            expected = in_float64(operand).float()
        torch.testing.assert_close(operand.dequantize(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("_on_each_path")
def test_mxint8_rounds_to_even_and_stays_within_127():
    values = torch.arange(-511, 513).view(-1, 16).clamp(max=511) / 256
    values = torch.cat([values, torch.ones_like(values)], 1)
    ours, _ = quantize_operand(values, "mxint8")
    assert (ours.scales == 127).all()
    assert np.array_equal(ours.codes.view(torch.int8), np.rint(values.numpy() * 64).clip(-127, 127))


@pytest.mark.usefixtures("_on_each_path")
def test_nvfp4_equals_torchao():
    with_zeros = varied(32, 64).index_fill(0, torch.tensor([3]), 0)
    for values in (varied(96, 160), varied(64, 48).bfloat16(), edges("e2m1"), with_zeros):
        scale = nvfp4_tensor.per_tensor_amax_to_scale(values.abs().max())
        scales, codes = nvfp4_tensor.nvfp4_quantize(values, 16, scale)
        ours, _ = quantize_operand(values, "nvfp4")
        assert ours.tensor_scale == scale
        assert torch.equal(bits(ours.scales), bits(scales))
        assert torch.equal(ours.codes, bits(codes))


@pytest.mark.usefixtures("_on_each_path")
@pytest.mark.parametrize("scaling", ["row", "tensor", "block"])
@pytest.mark.parametrize("fmt", ["fp8", "fp8_e5m2"])
def test_fp8_equals_torchao(fmt, scaling):
    from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

    values, dtype = varied(256, 384), TORCHAO_TYPES["mx" + fmt]
    for ours in quantize_operand(values, f"{fmt}_{scaling}", along_columns=True):
        scales = _choose_scale_float8(values, list(ours.block), dtype)
        assert torch.equal(ours.scales, scales)
        assert torch.equal(ours.codes, bits(_quantize_affine_float8(values, scales, dtype)))


@pytest.mark.usefixtures("_on_each_path")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("fmt", FORMATS)
def test_nan_and_inf_spoil_their_own_block_and_show_in_products(fmt, bad):
    values = varied(160, 200)
    values[140, 70] = bad
    for operand in quantize_operand(values, fmt, along_columns=True):
        height, width = operand.block
        in_block = (torch.arange(160) // height == 140 // height)[:, None] & (
            torch.arange(200) // width == 70 // width
        )
        assert torch.equal(operand.dequantize().isnan(), in_block)
        zeros, _ = quantize_operand(torch.zeros(3, 200).index_fill(1, torch.tensor([0]), 1), fmt)
        product = multiply(operand, zeros, transpose_b=True)
        assert torch.equal(product.isnan(), in_block.any(1, keepdim=True).expand(-1, 3))


@pytest.mark.parametrize("rule", TORCHAO_RULES)
def test_a_nan_block_has_torchaos_scale(rule):
    values = varied(2, 64)
    values[1, 3] = torch.nan
    scales, _ = to_mx(values, torch.float8_e4m3fn, 32, TORCHAO_RULES[rule])
    assert torch.equal(quantize_operand(values, "mxfp8", scale_rule=rule)[0].scales, bits(scales))


@pytest.mark.parametrize("fmt", FORMATS)
def test_kernels_equal_the_emulation_at_any_size_and_option(fmt, monkeypatch):
    shapes = [(1, 1), (1, 70), (33, 1), (5, 17), (130, 259), (40, 1100), (0, 5), (5, 0)]
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
    for shape, seed in itertools.product(shapes, [None, -(2**40) - 7]):
        values = varied(*shape).to(next(dtypes))
        values = values.t().contiguous().t() if shape[0] == 5 else values
        options = {"along_columns": True, "seed": seed}
        if seed is not None and values.numel():
            scheme = SCHEMES[fmt]
            options |= {
                "scale_rule": "ceil",
                "first_row": 64,
                "amax_rows": varied(*scheme.scales_shape(*shape, True)).abs() * 9,
                "amax_columns": varied(*scheme.scales_shape(*shape, False)).abs() * 9,
                "tensor_amax": torch.tensor(300.0),
            }
        ours = quantize_operand(values, fmt, **options)
        decoded = [operand.dequantize() for operand in ours]
        with monkeypatch.context() as patch:
            patch.setattr(operands, "_kernels_for", lambda *_: operands.emulation)
            emulated = quantize_operand(values, fmt, **options)
            for operand, other, own in zip(ours, emulated, decoded, strict=True):
                assert_same(operand, other)
                torch.testing.assert_close(own, other.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp8", "mxint8", "nvfp4", "fp8"])
def test_stochastic_rounding_is_unbiased_and_seeded(fmt):
    row = torch.linspace(-1, 1, 32)[None] * 1.5
    values = row.expand(20000, -1)
    first, _ = quantize_operand(values, fmt, seed=1, scale_rule="ceil")
    decoded = first.dequantize()
    assert all(len(column.unique()) <= 2 for column in decoded.t())
    nearest = quantize_operand(row, fmt, scale_rule="ceil")[0].dequantize()
    assert (decoded.mean(0) - row).norm() < 0.05 * (nearest - row).norm()
    assert_same(first, quantize_operand(values, fmt, seed=1, scale_rule="ceil")[0])
    other, _ = quantize_operand(values, fmt, seed=2, scale_rule="ceil")
    assert not torch.equal(first.codes, other.codes)


@pytest.mark.parametrize("fmt", FORMATS)
def test_the_three_products_are_exact_at_ragged_sizes(fmt):
    for rows, outputs, inputs in [(70, 131, 300), (530, 67, 45), (13, 19, 17)]:
        x, weight, gradient = (
            quantize_operand(varied(*shape, seed), fmt, along_columns=True)
            for seed, shape in enumerate([(rows, inputs), (outputs, inputs), (rows, outputs)])
        )
        bias = varied(1, outputs)[0]
        y = multiply(x[0], weight[0], transpose_b=True, bias=bias)
        assert_near(y, in_float64(x[0]) @ in_float64(weight[0]).t() + bias)
        assert_near(
            multiply(gradient[0], weight[1]), in_float64(gradient[0]) @ in_float64(weight[1])
        )
        of_weight = multiply(gradient[1], x[1], transpose_a=True)
        assert_near(of_weight, in_float64(gradient[1]).t() @ in_float64(x[1]))
        rounded = multiply(gradient[1], x[1], transpose_a=True, dtype=torch.bfloat16)
        assert torch.equal(rounded, of_weight.bfloat16())


def test_any_two_factors_multiply_in_any_direction():
    values = varied(140, 140)
    factors = [values, values.bfloat16(), values.half().t(), values.bfloat16()[:1].expand(140, -1)]
    for fmt in ("mxfp4", "mxint8", "mxfp6", "mxfp8", "nvfp4", "fp8", "fp8_block"):
        factors += quantize_operand(values, fmt, along_columns=True)
    decoded = [in_float64(factor) for factor in factors]
    pairs = itertools.product(zip(factors, decoded, strict=True), repeat=2)
    for ((a, of_a), (b, of_b)), turn in itertools.product(pairs, range(4)):
        product = multiply(a, b, transpose_a=turn > 1, transpose_b=turn % 2 == 1)
        left, right = of_a.t() if turn > 1 else of_a, of_b.t() if turn % 2 else of_b
        # Equal rows make whole columns cancel, so the terms' sizes are the measure.
        assert ((product - left @ right).abs() <= 2e-6 * (left.abs() @ right.abs())).all()


@pytest.mark.parametrize("sizes", [(1e-39, 1e30), (1e33, 1e-30), (1e-14, 1e-14), (1e-20, 1e-12)])
@pytest.mark.parametrize("fmt", ["mxfp8", "mxfp8_e5m2", "mxfp4", "mxint8", "nvfp4", "fp8"])
def test_products_stay_exact_near_the_ends_of_float32(fmt, sizes):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        quantize_operand(torch.randn(40, 96, generator=generator) * size, fmt)[0] for size in sizes
    )
    assert_near(multiply(a, b, transpose_b=True), in_float64(a) @ in_float64(b).t())


def test_an_empty_sum_is_the_bias():
    a, b = (quantize_operand(torch.ones(rows, 0), "mxfp8")[0] for rows in (2, 3))
    bias = torch.tensor([1.0, 2, 3])
    assert torch.equal(multiply(a, b, transpose_b=True, bias=bias), bias.expand(2, 3))


def test_an_operand_whose_parts_do_not_fit_is_refused():
    good, _ = quantize_operand(varied(4, 64), "mxfp8")
    changes = [
        {"shape": (5, 64)},
        {"block": (1, 16)},
        {"block": (0, 32)},
        {"element": "e2m1"},
        {"element": "e9m9"},
        {"scales": good.scales.half()},
    ]
    for change in changes:
        with pytest.raises(packmul.Error, match="operand"):
            multiply(replace(good, **change), good, transpose_b=True)
        with pytest.raises(packmul.Error, match="operand"):
            replace(good, **change).dequantize()
