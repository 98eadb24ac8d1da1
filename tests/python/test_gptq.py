"""`quantize` with importance and with a Hessian."""

import pytest
import torch

import packmul
from ggml_reference import GGML_FORMATS, decode

SCALAR = [it for it in packmul.formats() if packmul.format_info(it).levels and it != "sparse_int8"]


def correlated(rows, columns):
    return torch.randn(rows, 40) @ torch.randn(40, columns) / 8 + torch.randn(
        rows, columns
    ) * torch.rand(columns)


def output_error(x, weight, values):
    return (x @ (weight.dequantize() - values).mT).norm()


@pytest.mark.parametrize("format", SCALAR)
def test_feedback_beats_importance_on_unseen_inputs(format):
    values, (x, unseen) = torch.randn(32, 512), correlated(4000, 512).chunk(2)
    hessian = x.T @ x / len(x)
    weight = packmul.quantize(values, format, hessian=hessian)
    rounded = packmul.quantize(values, format, importance=hessian.diagonal())
    assert output_error(unseen, weight, values) < 0.9 * output_error(unseen, rounded, values)
    if format in GGML_FORMATS:
        assert (decode(weight.to_blocks().numpy(), format) == weight.dequantize().numpy()).all()


def published_gptq(values, hessian, nearest):
    """Frantar et al.'s form, with the inverse's Cholesky factor, in float64."""
    order = hessian.diagonal().argsort(descending=True)
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(len(order))
    upper = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    rest, result = values[:, order].double(), torch.empty_like(values)
    for k, column in enumerate(order):
        result[:, column] = nearest(rest[:, k], column)
        rest -= ((rest[:, k] - result[:, column]) / upper[k, k])[:, None] * upper[k]
    return result


@pytest.mark.parametrize("format", ["int8", "int4", "int2_g32", "fp8_block"])
def test_is_the_published_algorithm(format):
    values, x = torch.randn(16, 200), correlated(1000, 200)
    hessian = x.T @ x / len(x)
    weight, info = packmul.quantize(values, format, hessian=hessian), packmul.format_info(format)

    def nearest(column, index):
        if format == "int8":
            scale = packmul.int8_codes(weight)[1]
            return (column / scale).round().clamp(-128, 127) * scale
        _, scales, zeros = packmul.to_codes(weight)
        scale = scales[:, (group := index // info.group_values)].double()
        if zeros is None:
            return (column / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
        codes = ((column / scale).round() + zeros[:, group]).clamp(0, 2**info.code_bits - 1)
        return (codes - zeros[:, group]) * scale

    expected = published_gptq(values, hessian, nearest)
    # A tie that rounds the other way changes the rest of its row.
    assert weight.dequantize().isclose(expected, rtol=1e-6).all(1).sum() >= 14


def test_singular_dead_and_empty_statistics_still_give_a_good_weight():
    values, x = torch.randn(32, 256), torch.randn(3, 256)
    x[:, ::3] = 0
    plain = (packmul.quantize(values, "q4_k").dequantize() - values).norm()
    for hessian in (x.T @ x, torch.zeros(256, 256), torch.ones(256, 256), 1e30 * x.T @ x):
        weight = packmul.quantize(values, "q4_k", hessian=hessian)
        assert (weight.dequantize() - values).norm() < 2 * plain


def test_each_expert_has_its_own_and_statistics_are_of_the_unscaled_input():
    values, scale = torch.randn(3, 16, 256), 2.0 ** torch.randint(-3, 4, (256,))
    x = torch.stack([correlated(600, 256) for _ in values])
    hessians = x.mT @ x
    stack = packmul.quantize(values, "q3_k", hessian=hessians, input_scale=scale)
    for expert, own, hessian in zip(stack, values, hessians, strict=True):
        alone = packmul.quantize(own * scale, "q3_k", hessian=hessian / scale / scale[:, None])
        assert torch.equal(expert.to_blocks(), alone.to_blocks())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": torch.ones(31)}, r"importance .* of shape \[32\], not"),
        ({"importance": torch.ones(4, 32)}, r"importance .* of shape \[32\], not"),
        ({"importance": -torch.ones(32)}, "finite and not negative"),
        ({"importance": "much"}, "must be numbers"),
        ({"hessian": torch.ones(32)}, r"hessian .* of shape \[32, 32\], not"),
        ({"hessian": torch.full((32, 32), torch.nan)}, "hessian must be finite"),
        ({"hessian": 10 * torch.eye(32) - 9}, "far from positive"),
    ],
)
def test_bad_statistics(options, message):
    with pytest.raises(packmul.Error, match=message):
        packmul.quantize(torch.ones(4, 32), "q4_0", **options)
