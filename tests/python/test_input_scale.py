"""A scale for each input channel, against float64 PyTorch on the stored values and x / scale."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from accuracy import error

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")


@pytest.fixture
def scale():
    return torch.randn(512).exp()


@pytest.fixture
def stored():
    return packmul.quantize(torch.randn(48, 512), "q4_k")


@pytest.fixture
def weight(stored, scale):
    return stored.with_input_scale(scale)


@pytest.fixture
def dense(stored, scale):
    return stored.dequantize() / scale


def test_every_format_divides_once(format, scale, dtype):
    values, bias = torch.randn(40, 512), torch.randn(40)
    weight = packmul.quantize(values, format, input_scale=scale)
    stored = packmul.quantize(values * scale, format)
    assert torch.equal(weight.to_blocks(), stored.to_blocks())
    assert torch.equal(weight.input_scale, scale)
    assert torch.equal(weight.dequantize(), stored.dequantize() / scale)
    for rows in (1, 7, 70):
        x = (torch.randn(rows, 512) * scale).to(dtype)
        expected = F.linear(x.double() / scale, stored.dequantize().double(), bias.double())
        with packmul.fallbacks("error"):
            assert error(F.linear(x, weight, bias), expected) < 0.015


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[5:40],
        lambda w: w[:, 256:],
        lambda w: w[3:, 70:333],
        lambda w: w.t(),
        lambda w: w[:, 256:].t().clone(),
        lambda w: w.view(3, 16, 512)[1],
        lambda w: w[7:, 300:].clone(),
        lambda w: torch.cat([w[20:], w[:3]]),
        lambda w: torch.cat([w[:, 256:], w[:, :256]], 1),
        lambda w: copy.deepcopy(w[:, 256:]),
        lambda w: pickle.loads(pickle.dumps(w[9:, 256:500])),
        lambda w: w.clone().share_memory_(),
    ],
)
def test_it_follows_the_weight(weight, dense, change, exact, grad_mode):
    with grad_mode(), packmul.fallbacks("error"):
        actual, expected = change(weight), change(dense)
        assert torch.equal(actual.dequantize(), expected)
        assert actual.input_scale is not None
        x = torch.randn(9, expected.shape[1])
        assert error(F.linear(x, actual), x @ expected.T) < 1e-5


def test_no_operator_drops_it(weight, dense, stored, exact):
    ids, x = torch.tensor([[4, 1], [4, 0]]), torch.randn(3, 1024)
    for call in (
        lambda w: F.embedding(ids, w),
        lambda w: F.embedding(ids, w.t()),
        lambda w: w[ids] + 0,
        lambda w: w[3, 7] + 0,
        lambda w: w.view(6, 8, 512)[ids[0]] + 0,
        lambda w: torch.cat([w, stored]) + 0,
        lambda w: torch.cat([w.t(), w.t()]) + 0,
        lambda w: w.reshape(96, 256).clone() + 0,
        lambda w: F.linear(x, w.view(24, 1024)),
        lambda w: F.linear(x[:, :512], w[::2]),
        lambda w: w.clone().mul_(2) + 0,
        lambda w: w[:0].clone() + 0,
    ):
        assert_close(call(weight), call(dense), rtol=1e-4, atol=1e-3)


def test_scales_compose_and_fit_views_and_blocks_that_span_rows(weight, stored, scale, exact):
    assert torch.equal(weight.with_input_scale(2).input_scale, 2 * scale)
    assert torch.equal(weight[:, 9:20].input_scale, scale[9:20])
    assert stored.input_scale is None
    spanning = packmul.from_blocks(stored.to_blocks(), "q4_k", (64, 384))
    for base in (stored[2:, 100:484], spanning):
        scaled, x = base.with_input_scale(scale[:384]), torch.randn(5, 384)
        assert error(F.linear(x, scaled), F.linear(x / scale[:384], base.dequantize())) < 1e-5
        assert torch.equal(scaled.clone().dequantize(), base.dequantize() / scale[:384])


def test_gradients_adapters_and_merges_see_the_unscaled_input(weight, dense, scale, exact):
    down, up, change = torch.randn(4, 512), torch.randn(48, 4), torch.randn(48, 512)
    x = torch.randn(20, 512, requires_grad=True)

    def check(expected):
        ours, theirs = F.linear(x, weight), F.linear(x, expected)
        assert error(ours, theirs) < 1e-5
        assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs))) < 1e-5
        assert torch.equal(weight.base().dequantize(), dense)

    check(dense)
    weight.add_adapter("a", down, up)
    check(dense + up @ down)
    weight += change
    check(dense + up @ down + change)
    weight -= change
    weight.remove_adapter("a")
    check(dense)
    assert (weight.delta, weight.adapters) == (None, {})


def test_loading_keeps_it_or_takes_the_sources(weight, stored, scale):
    values = torch.randn(48, 512)
    expected = packmul.quantize(values, "q4_k", input_scale=scale).dequantize()
    assert torch.equal(weight.clone().copy_(values).dequantize(), expected)
    assert torch.equal(stored.clone().copy_(weight).input_scale, scale)
    assert weight.copy_(stored).input_scale is None


def test_in_a_model_through_casts_graphs_and_files(weight, dense, scale, exact, tmp_path):
    layer, x, file = nn.Linear(512, 48, bias=False), torch.randn(5, 512), io.BytesIO()
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bfloat16().float()
    torch.compiler.reset()
    torch.export.save(torch.export.export(layer, (x,)), file)
    for call in (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.export.load(file).module(),
    ):
        assert error(call(x), x @ dense.T) < 1e-5

    packmul.save(layer.state_dict(), tmp_path / "w.safetensors")
    torch.save(layer.state_dict(), tmp_path / "w.pt")
    for state in (packmul.load(tmp_path / "w.safetensors"), torch.load(tmp_path / "w.pt")):
        layer.to("meta").to_empty(device="cpu").load_state_dict(state)
        assert torch.equal(layer.weight.dequantize(), dense)
    with pytest.raises(packmul.Error, match="'weight' has an input scale, which GGUF cannot hold"):
        packmul.save(layer.state_dict(), tmp_path / "w.gguf")


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (0.0, "positive and finite in float32, but channel 0 has 0"),
        (torch.tensor([1.0] * 511 + [-2]), "channel 511 has -2"),
        (float("nan"), "has nan"),
        (1e300, "has inf"),
        (torch.ones(48), "one for each of the 512 input channels"),
        (torch.ones(512, 1), "one for each of the 512 input channels"),
        ("2", "must be numbers"),
    ],
)
def test_a_bad_scale_is_refused(stored, scale, message):
    for call in (
        lambda: packmul.quantize(torch.ones(48, 512), "q8_0", input_scale=scale),
        lambda: stored.with_input_scale(scale),
        lambda: packmul.compat.WeightTensorWithLinearActivationScaleMetadata(stored, scale),
    ):
        with pytest.raises(packmul.Error, match=message):
            call()
