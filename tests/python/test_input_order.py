"""A permutation of the input channels, against PyTorch on the stored values moved by indexing."""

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


def moved(values, order):
    result = torch.empty_like(values)
    result[..., order] = values
    return result


@pytest.fixture
def order():
    return torch.randperm(512)


@pytest.fixture(params=["q4_k", "int8"])
def stored(request):
    return packmul.quantize(torch.randn(48, 512), request.param)


@pytest.fixture
def weight(stored, order):
    return stored.with_input_order(order)


@pytest.fixture
def dense(stored, order):
    return moved(stored.dequantize(), order)


def test_linear_gathers_its_input(weight, stored, order, dtype):
    assert stored.input_order is None
    assert torch.equal(weight.input_order, order)
    assert "input_order=True" in repr(weight)
    bias = torch.randn(48)
    for batch in ((), (1, 1), (7,), (0,), (2, 35)):
        x = torch.randn(*batch, 1024).to(dtype)[..., ::2]
        with packmul.fallbacks("error"):
            assert torch.equal(F.linear(x, weight, bias), F.linear(x[..., order], stored, bias))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[5:40],
        lambda w: w[5:6],
        lambda w: w[3:, 70:333],
        lambda w: w[:, 9:10],
        lambda w: w.t(),
        lambda w: w[2:, 256:].t().clone(),
        lambda w: w.view(3, 16, 512)[1],
        lambda w: w[7:, 300:].clone(),
        lambda w: w[::2].contiguous(),
        lambda w: w[torch.tensor([4, 1, 4])],
        lambda w: w.view(3, 16, 512)[torch.tensor([2, 0])][0],
        lambda w: w.view(3, 16, 512)[:, torch.tensor([2, 0, 9, 5])][1],
        lambda w: torch.cat([w[20:], w[:3].clone()]),
        lambda w: torch.cat([w.t(), w.t()], 1),
        lambda w: torch.stack([w[:9], w[9:18]])[1],
        lambda w: copy.deepcopy(w[:, 256:]),
        lambda w: pickle.loads(pickle.dumps(w[9:, 256:500])),
        lambda w: w.clone().share_memory_(),
    ],
)
def test_it_follows_the_weight(weight, dense, change, exact):
    with packmul.fallbacks("error"):
        actual, expected = change(weight), change(dense)
        assert torch.equal(actual.dequantize(), expected)
        x, bias = torch.randn(9, expected.shape[1]), torch.randn(len(expected))
        assert error(F.linear(x, actual, bias), F.linear(x, expected, bias)) < 1e-5


def test_no_operator_drops_it(weight, dense, stored, exact):
    ids, x = torch.tensor([[4, 1], [4, 0]]), torch.randn(3, 1024)
    for call in (
        lambda w: F.embedding(ids, w),
        lambda w: F.embedding(ids, w[2:, 100:300]),
        lambda w: F.embedding(ids, w.t()),
        lambda w: w[:, 256:][ids] + 0,
        lambda w: w[0][ids] + 0,
        lambda w: w[3, 7] + 0,
        lambda w: torch.cat([w, stored]) + 0,
        lambda w: torch.cat([w[:, 256:], w[:, :256]], 1) + 0,
        lambda w: torch.cat([w.t(), w.t()]) + 0,
        lambda w: w[:, 256:].contiguous() + 0,
        lambda w: w.reshape(96, 256).clone() + 0,
        lambda w: F.linear(x, w.view(24, 1024)),
        lambda w: F.linear(x[:, :512], w[::2]),
        lambda w: F.linear(x[:, :256], w[:, ::2]),
        lambda w: F.linear(x[:, :0], w[:, :0]),
        lambda w: torch.bmm(x.view(3, 2, 512), w.view(3, 16, 512).mT),
        lambda w: F.conv1d(x.view(3, 512, 2), w[:, :, None]),
        lambda w: w.clone().mul_(2) + 0,
        lambda w: w[:0].clone() + 0,
    ):
        assert_close(call(weight), call(dense), rtol=1e-4, atol=1e-3)
    assert_close(weight.scaled(2).dequantize(), 2 * dense)


def test_orders_compose_and_fit_views_and_blocks_that_span_rows(order, exact):
    stored = packmul.quantize(torch.randn(48, 512), "q4_k")
    weight, second, short = stored.with_input_order(order), torch.randperm(512), torch.randperm(384)
    assert torch.equal(weight.with_input_order(second).input_order, second[order])
    assert torch.equal(weight.t().input_order, order)
    with packmul.fallbacks("error"):
        joined = torch.cat([stored, weight], 1)
    assert torch.equal(joined.dequantize()[:, 512:], weight.dequantize())
    assert torch.equal(joined[:, 512:].input_order, order)
    with pytest.raises(packmul.Error, match="no range of the stored columns"):
        _ = weight[:, :256].input_order

    spanning = packmul.from_blocks(stored.to_blocks(), "q4_k", (64, 384))
    for base in (stored[2:, 100:484], spanning):
        ordered, x = base.with_input_order(short), torch.randn(5, 384)
        assert torch.equal(ordered.input_order, short)
        with packmul.fallbacks("error"):
            assert error(F.linear(x, ordered), F.linear(x[:, short], base.dequantize())) < 1e-5
        assert torch.equal(ordered[3:].clone().dequantize(), moved(base.dequantize(), short)[3:])


@pytest.mark.parametrize("has_scale", [False, True])
def test_gradients_scales_adapters_and_merges_count_input_channels(
    weight, dense, stored, order, has_scale, exact
):
    if has_scale:
        scale = torch.randn(512).exp()
        weight, dense = weight.with_input_scale(scale), dense / scale
        other_way = stored.with_input_scale(scale[order]).with_input_order(order)
        assert torch.equal(other_way.dequantize(), dense)
    down, up, change = torch.randn(4, 512), torch.randn(48, 4), torch.randn(48, 512)
    x, ids = torch.randn(20, 512, requires_grad=True), torch.tensor([7, 0])

    def check(expected):
        for part in (slice(None), slice(100, 300)):
            with packmul.fallbacks("error"):
                ys = [F.linear(x[:, part], it[:, part]) for it in (weight, expected)]
                assert error(*ys) < 1e-5
                assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in ys)) < 1e-5
        assert error(F.embedding(ids, weight), expected[ids]) < 1e-5
        assert error(weight[5:, 300:].clone().dequantize(), expected[5:, 300:]) < 1e-5
        assert torch.equal(weight.base().dequantize(), dense)

    check(dense)
    weight.add_adapter("a", down, up)
    check(dense + up @ down)
    weight += change
    check(dense + up @ down + change)
    weight -= change
    weight.remove_adapter("a")
    check(dense)
    assert torch.equal(weight.input_order, order)


def test_quantizing_into_it_keeps_it(weight, stored, order):
    values = torch.randn(48, 512)
    expected = moved(packmul.quantize(values[:, order], stored.format).dequantize(), order)
    assert torch.equal(weight.clone().copy_(values).dequantize(), expected)
    assert torch.equal(stored.clone().copy_(weight).input_order, order)

    layer = nn.Linear(512, 48)
    layer.weight = nn.Parameter(weight.with_input_scale(torch.rand(512) + 1), requires_grad=False)
    layer.weight.add_adapter("a", torch.randn(4, 512), torch.randn(48, 4))
    wanted = layer.weight.dequantize()
    packmul.bake_lora(layer, "q8_0")
    assert torch.equal(layer.weight.input_order, order)
    assert error(layer.weight.dequantize(), wanted) < 0.01


def test_in_a_model_through_casts_graphs_and_files(weight, dense, exact, tmp_path):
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
        assert layer.to("meta").weight.input_order.is_meta
        layer.to_empty(device="cpu").load_state_dict(state)
        assert torch.equal(layer.weight.dequantize(), dense)
    with pytest.raises(packmul.Error, match="'weight' has an input order, which GGUF cannot hold"):
        packmul.save(layer.state_dict(), tmp_path / "w.gguf")
    with pytest.raises(packmul.Error, match="blocks cannot hold this weight's input order"):
        weight.to_blocks()


def test_the_saved_version_is_the_oldest_that_holds_it_and_damage_is_refused(stored, weight):
    states = [it.__reduce_ex__(2) for it in (stored, stored.with_input_scale(2), weight)]
    assert [version for _, (version, _) in states] == [3, 4, 5]
    rebuild, (version, state) = states[-1]
    for damaged in (torch.zeros(512).long(), torch.arange(500), torch.arange(512).int()):
        with pytest.raises(packmul.Error, match="input order"):
            rebuild(version, state | {"input_order": damaged})


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, *range(511)], "permutation of 0 to 511, but it lacks 511"),
        (torch.arange(1, 513), "lacks 0"),
        (torch.arange(-1, 511), "lacks 511"),
        (torch.arange(48), "an integer for each of the 512 input channels"),
        (torch.arange(512.0), "not torch.float32"),
        ("012", "must be integers"),
    ],
)
def test_what_is_no_permutation_is_refused(stored, order, message):
    with pytest.raises(packmul.Error, match=message):
        stored.with_input_order(order)
