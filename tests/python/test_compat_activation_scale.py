"""The stand-in for torchao's activation-scaled weight, against `F.linear(x / scale, inner)`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import packmul
from packmul.compat import WeightTensorWithLinearActivationScaleMetadata as Scaled
from packmul.compat import to_weight_tensor_with_linear_activation_scale_metadata


@pytest.fixture(params=["float", "packed"])
def inner(request):
    values = torch.randn(48, 256)
    return values if request.param == "float" else packmul.quantize(values, "q4_0")


@pytest.fixture(params=[(), (1,), (256,), (1, 256)], ids=str)
def scale(request):
    return torch.randn(request.param).exp()


def assert_near(actual, expected):
    assert type(actual) is torch.Tensor
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_is_the_inner_weight_with_a_divided_input(inner, scale, grad_mode):
    weight = to_weight_tensor_with_linear_activation_scale_metadata(inner, scale)
    assert (weight.original_weight_tensor is inner, weight.scale is scale) == (True, True)
    assert (weight.shape, weight.dtype, weight.device) == (inner.shape, inner.dtype, inner.device)
    x, bias, dense = torch.randn(2, 3, 256), torch.randn(48), inner.dequantize()
    with grad_mode(), packmul.fallbacks("error"):
        assert_near(F.linear(x, weight), F.linear(x / scale, dense))
        assert_near(F.linear(x, weight, bias), F.linear(x / scale, dense, bias))
        assert_near(F.linear(input=x, weight=weight, bias=bias), F.linear(x / scale, dense, bias))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.detach(),
        lambda w: w.clone(),
        lambda w: w[8:20],
        lambda w: w[:, 64:160],
        lambda w: w.chunk(2, -1)[1],
        lambda w: w.t(),
        lambda w: w.t()[32:].t(),
        lambda w: w.to("cpu", copy=True),
        copy.deepcopy,
    ],
)
def test_the_scale_follows(inner, scale, change, grad_mode):
    weight, dense = Scaled.from_float(inner, scale), inner.dequantize() / scale
    with grad_mode():
        actual, expected = change(weight), change(dense)
        assert type(actual) is Scaled
        x = torch.randn(5, expected.shape[1])
        assert_near(F.linear(x, actual), F.linear(x, expected))
        assert_near(x @ actual.t(), x @ expected.t())


def test_wraps_another_librarys_subclass():
    first, second = torch.randn(8, 16), torch.randn(8, 16)
    scale, x = torch.rand(16) + 1, torch.randn(3, 16)
    y = F.linear(x[:, 4:], Scaled(TwoTensor(first, second), scale).clone()[:, 4:])
    assert_near(y.b, F.linear((x / scale)[:, 4:], second[:, 4:]))


def test_follows_changes_and_passes_gradients(inner):
    weight, x = Scaled(inner, torch.ones(256)), torch.randn(4, 256, requires_grad=True)
    F.linear(x, weight)
    weight.scale.mul_(4)
    F.linear(x, weight).sum().backward()
    assert_near(x.grad, inner.dequantize().sum(0).expand(4, 256) / 4)
    with pytest.raises(packmul.Error, match="does not support mul_"):
        weight.mul_(2)


def test_as_a_parameter(inner, tmp_path):
    scale, x = torch.rand(256) + 1, torch.randn(4, 256)
    layer, other = nn.Linear(256, 48), nn.Linear(256, 48)
    layer.weight = nn.Parameter(Scaled(inner, scale), requires_grad=False)
    other.weight = nn.Parameter(Scaled(inner.clone(), 3 * scale), requires_grad=False)
    expected = layer(x)
    torch.save(layer.state_dict(), tmp_path / "w.pt")
    other.load_state_dict(torch.load(tmp_path / "w.pt", weights_only=True))
    assert torch.equal(other(x), expected)
    torch.compiler.reset()
    with packmul.precision("exact"):
        assert_near(torch.compile(other, fullgraph=True, backend="aot_eager")(x), expected)
    y = layer.bfloat16()(x.bfloat16())
    assert (type(layer.weight), layer.weight.original_weight_tensor.dtype) == (Scaled, y.dtype)
    assert (y - expected).norm() < 0.01 * expected.norm()
    assert layer.to("meta").weight.scale.is_meta
