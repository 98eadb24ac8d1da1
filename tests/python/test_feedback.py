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


def test_is_the_published_algorithm():
    """Frantar et al.'s form, with the inverse's Cholesky factor, in float64."""
    values, x = torch.randn(16, 200), correlated(1000, 200)
    hessian = x.T @ x / len(x)
    codes, scales = packmul.int8_codes(packmul.quantize(values, "int8", hessian=hessian))
    order = hessian.diagonal().argsort(descending=True)
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(200)
    upper = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    rest, expected = values[:, order].double(), []
    for k in range(200):
        expected.append((rest[:, k] / scales).round().clamp(-128, 127))
        rest -= ((rest[:, k] - expected[-1] * scales) / upper[k, k])[:, None] * upper[k]
    # A tie that rounds the other way changes the rest of its row.
    assert (codes[:, order] == torch.stack(expected, 1)).all(1).sum() >= 14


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
