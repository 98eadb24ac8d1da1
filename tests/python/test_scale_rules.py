"""`quantize` with a scale rule or a seed."""

import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import packmul
from accuracy import error
from training_layers import TORCHAO_ELEMENTS, TORCHAO_RULES, by_torchao

FORMATS = [*TORCHAO_ELEMENTS, "mxint8", "nvfp4", "fp8", "fp8_tensor", "fp8_e5m2_block"]


def weight(*shape):
    """On a coarse grid, so that many values are ties, with rows of very different sizes."""
    return (torch.randn(shape) * 16).round() * 2.0 ** torch.randint(-12, 4, (*shape[:-1], 1))


@pytest.mark.parametrize("rule", TORCHAO_RULES)
@pytest.mark.parametrize("name", TORCHAO_ELEMENTS)
def test_mx_values_are_torchaos(name, rule):
    values = weight(3, 11, 96)
    packed = packmul.quantize(values, name, scale_rule=rule)
    assert (packed.format, packed.shape) == (name, values.shape)
    assert torch.equal(packed.dequantize().double(), by_torchao(values, name, rule))


def test_nvfp4_values_are_torchaos():
    values = weight(33, 128)
    scale = per_tensor_amax_to_scale(values.abs().max())
    expected = NVFP4Tensor.to_nvfp4(values, per_tensor_scale=scale).dequantize(torch.float32)
    packed = packmul.quantize(values, "nvfp4", scale_rule="nearest")
    assert (packed.format, packed.scale) == ("nvfp4", float(scale))
    torch.testing.assert_close(packed.dequantize(), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize(("scaling", "dims"), [("row", 1), ("tensor", (0, 1)), ("block", (0, 1))])
def test_fp8_codes_are_pytorchs(scaling, dims):
    values = torch.randn(33, 70)
    scale = values.abs().amax(dims, keepdim=True) / 448
    packed = packmul.quantize(values, "fp8", scaling=scaling, scale_rule="nearest")
    codes, scales, _ = packmul.to_codes(packed)
    assert torch.equal(codes, (values / scale).to(torch.float8_e4m3fn).view(torch.uint8))
    assert torch.equal(scales, scale.expand(33, 1))


@pytest.mark.parametrize("name", FORMATS)
def test_stochastic_rounding_is_seeded_and_unbiased(name):
    values, rule = torch.randn(8, 64), "ceil" if name.startswith("mx") else None
    draws = [packmul.quantize(values, name, scale_rule=rule, seed=seed) for seed in range(64)]
    again = packmul.quantize(values, name, scale_rule=rule, seed=5)
    assert torch.equal(again.to_blocks(), draws[5].to_blocks())
    mean = sum(draw.dequantize() for draw in draws) / 64
    assert error(mean, values) < error(again.dequantize(), values) / 4


@pytest.mark.parametrize("shape", [(64,), (0, 64), (4, 0), (2, 3, 64), (5, 64, 1, 1)])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxint8", "fp8_block"])
def test_shapes_types_and_input_scales_are_as_without_a_seed(name, shape):
    values = torch.randn(shape).bfloat16()
    scale = torch.rand(64) + 0.5 if values.numel() else None
    seeded, plain = (packmul.quantize(values, name, input_scale=scale, seed=it) for it in (1, None))
    for fact in ("shape", "dtype", "format", "format_options", "nbytes"):
        assert getattr(seeded, fact) == getattr(plain, fact)
    assert (seeded.dequantize() - values).norm() <= 0.25 * values.norm()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q4_0", {"seed": 1}, "not for q4_0"),
        ("int4", {"scale_rule": "floor"}, "not for int4"),
        ("fp8", {"seed": 1, "group_size": 32}, "not for fp8_g32"),
        ("fp8", {"seed": 1, "scale_dtype": torch.float16}, "float32 scale"),
        ("mxfp8", {"scale_rule": "nearest"}, "'floor' or 'ceil', not 'nearest'"),
        ("nvfp4", {"scale_rule": "ceil"}, "'nearest', not 'ceil'"),
        ("mxfp8", {"seed": 0.5}, "an integer"),
        ("mxfp8", {"seed": 0, "importance": torch.ones(96)}, "importance"),
        ("nvfp4", {"seed": 0}, "blocks of 64"),
    ],
)
def test_what_cannot_be_done_is_refused(name, options, message):
    with pytest.raises(packmul.Error, match=message):
        packmul.quantize(torch.randn(4, 96), name, **options)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 2.0**120])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_values_out_of_range_are_refused_with_their_place(name, bad):
    values = torch.randn(4, 64)
    values[2, 40] = bad
    with pytest.raises(packmul.Error, match="row 2, column 40"):
        packmul.quantize(values, name, scale_rule="floor")
