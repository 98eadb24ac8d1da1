"""The stand-in for torchao's activation-scaled weight, against `F.linear(x / scale, inner)`."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torchao.quantization import IntxUnpackedToInt8Tensor
from torchao.utils import TorchAOBaseTensor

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
        lambda w: w.T,
        lambda w: w.permute(-2, -1),
        lambda w: w.share_memory_(),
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moves_and_casts_torchaos_subclass(dtype):
    inner = IntxUnpackedToInt8Tensor.from_hp(torch.randn(8, 64), (1, 32), torch.int4)
    scale, x = torch.rand(64) + 1, torch.randn(3, 64)
    weight = Scaled(inner, scale).to(dtype, copy=True)
    assert weight.original_weight_tensor.dtype == dtype
    expected = F.linear(x / scale, inner)
    assert (F.linear(x.to(dtype), weight) - expected).norm() < 0.02 * expected.norm()
    assert weight.share_memory_().original_weight_tensor.qdata.is_shared()
    assert weight.to("meta").original_weight_tensor.qdata.is_meta


def test_a_copy_has_its_own_memory_and_a_shared_weight_shares_both_parts():
    weight = Scaled(torch.ones(2, 4), torch.ones(4))
    twin = weight.to("cpu", copy=True).share_memory_()
    for name in weight.tensor_data_names:
        assert getattr(twin, name).is_shared()
        assert not getattr(weight, name).is_shared()


def test_loads_a_file_of_torchaos_class(inner, scale, tmp_path, monkeypatch):
    """The installed torchao no longer has the class, but still the base that pickled it."""
    module = types.ModuleType("torchao.quantization.linear_activation_scale")
    kind = type(Scaled.__name__, (TorchAOBaseTensor,), {"__module__": module.__name__})
    setattr(module, kind.__name__, kind)
    old = torch.Tensor._make_wrapper_subclass(kind, inner.shape)
    old.original_weight_tensor, old.scale = inner, scale
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(old, tmp_path / "w.pt")
    weight, x = torch.load(tmp_path / "w.pt", weights_only=True), torch.randn(3, 256)
    assert type(weight) is Scaled
    assert_near(F.linear(x, weight), F.linear(x / scale, inner.dequantize()))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (torch.zeros(4), "channel 0 has 0"),
        (torch.tensor([1, -2, 1, 1]), "channel 1 has -2"),
        (torch.tensor(torch.nan), "channel 0 has nan"),
        (torch.ones(2), r"each of the 4 input channels, not .* \[2\]"),
        (torch.ones(4, device="meta"), "on the meta device"),
    ],
)
def test_a_bad_scale_is_refused_also_in_a_file(bad, cause, tmp_path):
    with pytest.raises(packmul.Error, match=cause):
        Scaled(torch.ones(2, 4), bad)
    weight = Scaled(torch.ones(2, 4), 1).t()
    weight.scale = bad
    torch.save(weight, tmp_path / "w.pt")
    with pytest.raises(packmul.Error, match=cause):
        torch.load(tmp_path / "w.pt", weights_only=True)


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


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_deep_copy_of_a_parameter_is_one_too(requires_grad):
    weight = Scaled(torch.randn(4, 8), torch.rand(8) + 0.5)
    copied = copy.deepcopy(nn.Parameter(weight, requires_grad))
    assert isinstance(copied, nn.Parameter)
    assert copied.requires_grad == requires_grad
