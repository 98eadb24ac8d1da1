"""In-place changes, deltas and adapters, against the same changes to the dense tensor."""

import copy
import gc
import pickle
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from packmul import DeltaWarning, Error, PackedTensor

pytestmark = [
    pytest.mark.usefixtures("exact"),
    pytest.mark.filterwarnings("ignore::packmul.DeltaWarning"),
]


@pytest.fixture
def weight():
    return packmul.quantize(torch.randn(48, 512), "q4_k")


def factors(weight, rank=4):
    return torch.randn(rank, weight.shape[1]) / 8, torch.randn(weight.shape[0], rank) / 8


def assert_holds(packed, dense, **tolerance):
    assert type(packed) is PackedTensor
    assert_close(packed.dequantize(), dense, **tolerance)


ADDING = {
    "add_": lambda w, d: w.add_(d, alpha=0.5),
    "a number": lambda w, d: w.sub_(1),
    "through data": lambda w, d: setattr(w, "data", w.data.__iadd__(d)),
    "transposed": lambda w, d: w.t().sub_(d.t()),
    "rows": lambda w, d: w.__setitem__(slice(3, 9), w[3:9].__iadd__(d[0])),
    "dense data": lambda w, d: setattr(w, "data", w.data * 1.01 + d),
    "values computed from data": lambda w, d: w.data.copy_(1.01 * (w.data + d)),
}


@pytest.mark.parametrize("write", ADDING)
def test_a_change_is_kept_beside_the_blocks(weight, write, grad_mode):
    dense, blocks, change = weight.dequantize(), weight.to_blocks(), torch.randn(48, 512) / 50
    with grad_mode(), pytest.warns(DeltaWarning, match="98.3 kB"):
        ADDING[write](weight, change)
    ADDING[write](dense, change)
    assert_holds(weight, dense)
    assert torch.equal(weight.base().to_blocks(), blocks)
    assert weight.nbytes == blocks.nbytes + dense.nbytes
    assert_close(weight.delta, dense - weight.base().dequantize())
    with pytest.raises(Error, match="delta or adapters"):
        weight.to_blocks()


REWRITING = {
    "through data": lambda w: w.data.mul_(1e-10),
    "row": lambda w: w.__setitem__(0, 0),
    "rows from a tensor": lambda w: w.__setitem__(slice(3), torch.rand(3, 512)),
    "mask": lambda w: w.__setitem__(w > 0, torch.nan),
    "flat view": lambda w: w.view(-1)[::2].zero_(),
    "diagonal": lambda w: w.diagonal().fill_(1),
    "out": lambda w: torch.neg(w, out=w),
    "foreach": lambda w: torch._foreach_add_([w[:2], w[1:3]], 1),
    "init": lambda w: nn.init.normal_(w),
    "batch_norm": lambda w: F.batch_norm(torch.randn(2, 512), w[0], w[1], training=True),
}


@pytest.mark.parametrize("write", REWRITING)
def test_any_other_write_takes_effect_in_a_float_format(weight, write, grad_mode):
    dense, rows = weight.dequantize(), weight[:9]
    with packmul.fallbacks("error"), pytest.raises(Error, match="falls back"):
        REWRITING[write](weight)
    assert weight.format == "q4_k"
    torch.manual_seed(1)
    with grad_mode(), pytest.warns(DeltaWarning, match="q4_k .48, 512. into f32 of 98.3 kB"):
        REWRITING[write](weight)
    torch.manual_seed(1)
    REWRITING[write](dense)
    assert_holds(weight, dense, rtol=0, atol=0, equal_nan=True)
    assert_holds(rows, dense[:9], rtol=0, atol=0, equal_nan=True)


REFUSED = {
    "t_": lambda w: w.t_(),
    "resize_": lambda w: w.resize_(3),
    "out of another shape": lambda w: torch.neg(torch.ones(3), out=w),
    "bits": lambda w: w.view(torch.int32).zero_(),
    "overlapping": lambda w: w[0].expand(3, 512).add_(torch.ones(3, 512)),
    "wrong shape": lambda w: w.add_(torch.ones(47, 512)),
    "complex": lambda w: w.add_(1j),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements")
@pytest.mark.parametrize("write", REFUSED)
def test_a_write_that_cannot_take_effect_raises(weight, write, grad_mode):
    blocks = weight.to_blocks()
    with grad_mode(), pytest.raises((Error, RuntimeError)):
        REFUSED[write](weight)
    assert torch.equal(weight.to_blocks(), blocks)


def test_a_copy_is_changed_without_its_original(weight):
    blocks = weight.to_blocks()
    for other in (weight.clone(), weight.half(), weight.scaled(1), weight[torch.tensor([1, 2])]):
        other += 1
        other *= 2
    assert torch.equal(weight.to_blocks(), blocks)


@pytest.mark.parametrize("place", [slice(5, 21), (slice(None), slice(256, None)), 47], ids=str)
def test_blocks_are_copied_into_a_part(weight, place):
    source, dense = packmul.quantize(torch.randn(48, 512), "q4_k"), weight.dequantize()
    with packmul.fallbacks("error"):
        weight[place] = source[place]
    dense[place] = source.dequantize()[place]
    assert weight.format == "q4_k"
    assert_holds(weight, dense, rtol=0, atol=0)


def test_floats_are_quantized_into_a_transposed_stack():
    stack, values = packmul.quantize(torch.randn(3, 16, 64), "q8_0").mT, torch.randn(3, 64, 16)
    stack.copy_(values)
    assert torch.equal(stack.mT.to_blocks(), packmul.quantize(values.mT, "q8_0").to_blocks())


def test_a_merge_by_copy_reports_its_loss(weight):
    with pytest.warns(DeltaWarning, match="loses most of a small change"):
        weight.copy_(weight + 0.01)
    assert weight.delta is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weight.copy_(0 * weight + torch.randn(48, 512))


@pytest.mark.parametrize(
    "changed",
    [
        lambda w: w.dequantize() + 0.01,
        lambda w: w.bfloat16() + 0.01,
        lambda w: w.double() + 0.01,
        lambda w: (torch.eye(48) + 0.001) @ w,
    ],
)
def test_the_loss_is_reported_however_the_values_were_read(weight, changed):
    with pytest.warns(DeltaWarning, match="loses most of a small change"):
        weight.data.copy_(changed(weight))


@pytest.mark.filterwarnings("error")
def test_loading_the_original_floats_is_no_merge():
    layer = nn.Linear(64, 8)
    floats = copy.deepcopy(layer.state_dict())
    layer.weight = nn.Parameter(packmul.quantize(layer.weight.detach(), "q4_0"), False)
    before = layer.weight.to_blocks()
    layer.load_state_dict(floats)
    assert torch.equal(layer.weight.to_blocks(), before)


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_change(weight, sparse):
    change = torch.randn(48, 512).relu()
    expected = weight.dequantize() + change
    weight += sparse(change)
    assert_holds(weight, expected)
    weight -= sparse(change)
    assert weight.delta is None


def test_a_shallow_copy_is_an_alias(weight):
    expected = weight.dequantize() + 1
    copy.copy(weight).add_(1)
    assert_holds(weight, expected)
    assert weight.is_set_to(copy.copy(weight))
    assert not any(map(weight.is_set_to, (weight[1:], weight.clone(), expected)))


def test_a_deep_copy_keeps_ties(weight):
    before = weight.dequantize()
    first, second = copy.deepcopy([weight.detach(), weight.detach()])
    first += 1
    assert_holds(second, before + 1)
    assert_holds(weight, before)


def test_a_dense_parameter_stays_dense(weight):
    parameter = nn.Parameter(torch.empty(96, 512))
    with torch.no_grad():
        parameter.copy_(torch.cat([weight, weight]))
    assert type(parameter) is nn.Parameter
    assert torch.equal(parameter[48:], weight.dequantize())


def test_its_own_values_leave_a_weight_as_it_is(format):
    weight = packmul.quantize(torch.randn(19, 256), format)
    blocks = weight.to_blocks()
    assert torch.equal(weight.copy_(weight.dequantize()).to_blocks(), blocks)


def test_loading_floats_quantizes_also_after_a_fallback(weight):
    layer, other = nn.Linear(512, 48), nn.Linear(512, 48)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.weight.data += layer.weight * 2
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer.weight.to_blocks(), packmul.quantize(other.weight, "q4_k").to_blocks())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=str)
def test_taking_every_change_away_frees_the_delta(weight, dtype, order):
    weight, blocks = weight.to(dtype), weight.to_blocks()
    changes = [torch.randn(48, 512) * size for size in (1, 0.03, 1e-3)]
    for change in changes:
        weight += change
    for index in order:
        assert weight.delta is not None
        weight -= changes[index].to(dtype)
    assert weight.delta is None
    assert torch.equal(weight.to_blocks(), blocks)


def test_values_computed_back_free_the_delta(weight, dtype):
    weight, blocks = weight.to(dtype), weight.to_blocks()
    factor, change = 1 + torch.randn(48, 1) / 20, torch.randn(48, 512) / 50
    weight.data = (factor * (weight.data + change)).to(dtype)
    assert weight.delta.abs().max() > 0.1
    weight.data = (weight.data / factor - change).to(dtype)
    assert torch.equal(weight.to_blocks(), blocks)


def test_a_small_change_to_assigned_values_is_not_taken_for_rounding(weight):
    weight = weight.bfloat16()
    weight.data = weight.dequantize() + (torch.randn(48, 512) / 500).bfloat16()
    before = weight.delta
    weight += torch.full((48, 512), 1e-4)
    assert_close(weight.delta, before + 1e-4, rtol=0, atol=1e-6)


def test_one_call_warns_once():
    weights = [packmul.quantize(torch.randn(512, 256), "q8_0") for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for weight in weights * 2:
            weight += 1
    assert [(one.category, one.filename) for one in caught] == [(DeltaWarning, __file__)]
    assert "524.3 kB" in str(caught[0].message)


def test_assigning_data_frees_the_old_tiles(weight):
    parameter = nn.Parameter(weight.clone(), requires_grad=False)
    tiles = weakref.ref(parameter._tiles)
    parameter.data = weight.to("meta")
    gc.collect()
    assert (tiles(), parameter.is_meta, parameter.format) == (None, True, "q4_k")
    parameter.data = weight
    assert isinstance(parameter, nn.Parameter)
    assert torch.equal(parameter.to_blocks(), weight.to_blocks())


def test_data_of_another_shape_makes_an_ordinary_parameter(weight):
    parameter, values = nn.Parameter(weight, requires_grad=False), torch.randn(50, 512)
    with pytest.warns(DeltaWarning, match="no longer packed"):
        parameter.data = values
    assert type(parameter) is nn.Parameter
    assert parameter.data_ptr() == values.data_ptr()


def test_an_optimizer_trains_a_packed_parameter(weight):
    x, results = torch.randn(4, 512), []
    for parameter in map(nn.Parameter, (weight.dequantize(), weight)):
        optimizer = torch.optim.AdamW([parameter], lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            F.linear(x, parameter).square().mean().backward()
            optimizer.step()
        results.append(parameter)
    assert_close(results[1].dequantize(), results[0], atol=1e-4, rtol=0)


# Adapters


def test_adapters_are_added_rescaled_and_removed(weight, dtype):
    x, dense = torch.randn(5, 512, dtype=dtype), weight.dequantize()
    before, size = F.linear(x, weight), weight.nbytes
    first, second = factors(weight), factors(weight, 7)
    weight.add_adapter("first", *first)
    weight.add_adapter("second", *second, scale=0.7)
    weight.rescale_adapter("first", -2)
    assert weight.adapters == {"first": -2, "second": 0.7}
    assert weight.nbytes == size + 11 * (48 + 512 + 1) * 4
    dense += -2 * first[1] @ first[0] + 0.7 * second[1] @ second[0]
    assert_holds(weight, dense)
    with packmul.fallbacks("error"):
        found = F.linear(x, weight)
    expected = F.linear(x.double(), dense.double())
    # The contract of `exact`, which lets 16-bit activations meet weights rounded to their type.
    error, of_pytorch = ((y - expected).norm() for y in (found, F.linear(x, dense.to(dtype))))
    assert error <= (1e-5 * expected.norm() if dtype == torch.float32 else 2 * of_pytorch)
    weight.remove_adapter("first")
    assert_holds(weight, dense + 2 * first[1] @ first[0])
    weight.remove_adapter("second")
    assert torch.equal(F.linear(x, weight), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, down, up: w.add_adapter("a", down, up), "already has"),
        (lambda w, down, up: w.add_adapter("b", up, down), r"down of \[rank, 512\]"),
        (lambda w, down, up: w.add_adapter("b", down * torch.inf, up), "NaN or Inf"),
        (lambda w, down, up: w.add_adapter("b", down, up, torch.nan), "finite"),
        (lambda w, down, up: w.add_adapter("b", None, up), "matrices"),
        (lambda w, down, up: w[0].add_adapter("b", down, up), "must be a matrix"),
        (lambda w, down, up: w[::2].add_adapter("b", down, up[::2]), "range"),
        (lambda w, down, up: w.remove_adapter("b"), r"no adapter named 'b', only \['a'\]"),
        (lambda w, down, up: w.rescale_adapter("b", 1), "no adapter"),
    ],
)
def test_an_adapter_that_does_not_fit(weight, change, message):
    weight.add_adapter("a", *factors(weight))
    dense = weight.dequantize()
    with pytest.raises(Error, match=message):
        change(weight, *factors(weight))
    assert torch.equal(weight.dequantize(), dense)


def test_concatenated_weights_keep_their_adapters_apart(weight):
    parts = [weight.clone() for _ in range(3)]
    parts[0].add_adapter("style", *factors(weight))
    parts[2].add_adapter("style", *factors(weight))
    joined = torch.cat(parts)
    assert joined.delta is None
    assert_holds(joined, torch.cat([part.dequantize() for part in parts]))
    joined.remove_adapter("style")
    assert torch.equal(joined.to_blocks(), weight.to_blocks().repeat(3, 1))


def random_range(chooser, size):
    start = chooser.randrange(size)
    return slice(start, chooser.randint(start + 1, size))


STEPS = [
    lambda w, r: w.t(),
    lambda w, r: w[random_range(r, w.shape[0])],
    lambda w, r: w[:, random_range(r, w.shape[1])],
    lambda w, r: w[:: r.randint(1, 3)],
    lambda w, r: w.clone(),
    lambda w, r: w.contiguous(),
    lambda w, r: copy.deepcopy(w),
    lambda w, r: pickle.loads(pickle.dumps(w)),
    lambda w, r: torch.cat([w, w], r.randrange(2)),
    lambda w, r: torch.stack([w, w], r.randrange(3)).flatten(1),
    lambda w, r: w[torch.tensor([r.randrange(len(w)) for _ in range(3)])],
    lambda w, r: w.scaled(2) if isinstance(w, PackedTensor) else w * 2,
    lambda w, r: w.clone().add_(r.random()),
    lambda w, r: w.clone().copy_(w),
]


@pytest.mark.parametrize("seed", range(150))
def test_deltas_and_adapters_follow_any_chain_of_operators(seed):
    chooser = random.Random(seed)
    shape = chooser.choice([(48, 512), (320, 320), (5, 256)])
    blocks = packmul.quantize(torch.randn(shape).view(-1, 256), "q4_k").to_blocks()
    weight = packmul.from_blocks(blocks, "q4_k", shape)
    dense = weight.dequantize()
    if seed % 2:
        change = torch.randn(shape)
        weight += change
        dense += change
    if seed % 3:
        rows = random_range(chooser, shape[0]) if seed % 3 == 1 else slice(None)
        down, up = factors(weight[rows].t())
        weight[rows].t().add_adapter("a", down, up, 3)
        dense[rows] += (3 * up @ down).t()
    for number, step in enumerate(chooser.choices(STEPS, k=3)):
        weight, dense = (step(w, random.Random(seed + number)) for w in (weight, dense))
    assert_close(weight + 0, dense, atol=1e-4, rtol=1e-5)
    x, indices = (
        torch.randn(3, dense.shape[1], requires_grad=True),
        torch.tensor([len(dense) - 1, 0]),
    )
    y = F.linear(x, weight)
    assert_close(y, F.linear(x, dense), atol=2e-3, rtol=1e-4)
    assert_close(torch.autograd.grad(y.sum(), x)[0][0], dense.sum(0), atol=2e-3, rtol=1e-4)
    assert_close(F.embedding(indices, weight), dense[indices], atol=1e-4, rtol=1e-5)
