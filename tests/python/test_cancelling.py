"""`fast` where most of a result cancels, and a row's bits among others. The C++ tests have more."""

import pytest
import torch
import torch.nn.functional as F

import packmul
from packmul._storage.operators import as_arguments
from packmul.devices import cpu

OUTPUTS, INPUTS = 160, 768


def assert_within_contract(y, reference):
    errors, norms = (y.double() - reference).norm(dim=1), reference.norm(dim=1)
    assert errors.norm() <= 0.02 * norms.norm()
    assert (errors <= 0.04 * norms).all()


def check(x, weight):
    assert_within_contract(F.linear(x, weight), x.double() @ weight.dequantize(torch.float64).t())


def mostly_unseen(rows, values, seen):
    """Inputs of which the weight maps all but a share to zero."""
    basis, x = torch.linalg.qr(values.t()).Q, torch.randn(rows, values.shape[1])
    return x - (1 - seen) * x @ basis @ basis.t()


@pytest.mark.parametrize("rows", [1, 16, 30, 100])
def test_inputs_near_the_null_space(format, rows):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for seen in (0.6, 0.4, 0.2, 0.05, 0.005):
        check(mostly_unseen(rows, weight.dequantize(), seen), weight)


@pytest.mark.parametrize("format", ["q2_k", "q4_1", "int2", "int4_row", "nf4"])
def test_runs_of_equal_inputs_add_up_the_errors_of_equal_weights(format):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for rows in (4, 100):
        for run in (32, 128, INPUTS):
            check(torch.randn(rows, INPUTS // run).repeat_interleave(run, 1), weight)


def test_one_bad_row_among_many_is_not_hidden_by_them():
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q4_k")
    x = torch.randn(300, INPUTS)
    x[[7, 299]] = mostly_unseen(2, weight.dequantize(), 0.1)
    check(x, weight)


def test_pruned_weights_in_each_shape_of_block():
    for block in ((1, 4), (8, 1), (1, 1)):
        weight = packmul.sparsify(torch.randn(OUTPUTS, 1280), block=block, sparsity=0.7)
        for rows in (1, 4, 40):
            check(mostly_unseen(rows, weight.dequantize(), 0.05), weight)


def test_a_delta_that_takes_most_of_the_weight_away():
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0")
    weight += -0.95 * weight.dequantize()
    assert weight.format == "q8_0"
    check(torch.randn(5, INPUTS), weight)


def test_shared_memory_is_judged_by_its_new_values():
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS) * 1e-3, "q8_0").share_memory_()
    check(torch.randn(2, INPUTS), weight)
    weight.copy_(packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0"))
    check(mostly_unseen(2, weight.dequantize(), 0.05), weight)


@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_a_row_has_the_bits_that_it_has_alone(format, dtype, mode):
    weight, bias = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format), torch.randn(OUTPUTS)
    x = F.silu(torch.randn(16, INPUTS)) * torch.randn(16, INPUTS)
    x[::3] = mostly_unseen(6, weight.dequantize(), 0.1)
    x, bias = x.to(dtype), bias.to(dtype)
    with packmul.precision(mode):
        alone = torch.stack([F.linear(row, weight, bias) for row in x])
        for rows in (3, 8, 16):
            assert torch.equal(F.linear(x[:rows], weight, bias), alone[:rows])


@pytest.mark.parametrize("block", [(1, 4), (4, 4), (8, 1), (1, 1)])
def test_so_does_a_row_of_a_sparse_product(block):
    weight = packmul.sparsify(torch.randn(OUTPUTS, 2304), block=block, sparsity=0.8)
    x = F.silu(torch.randn(16, 2304)) * torch.randn(16, 2304)
    alone = torch.stack([F.linear(row, weight) for row in x])
    for rows in (3, 5, 16):
        assert torch.equal(F.linear(x[:rows], weight), alone[:rows])


@pytest.mark.parametrize("has_scale", [False, True])
def test_and_a_row_with_adapters_on_reordered_inputs(has_scale):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "int4")
    weight = weight.with_input_order(torch.randperm(INPUTS))
    if has_scale:
        weight = weight.with_input_scale(torch.rand(INPUTS) + 0.5)
    weight.add_adapter("a", torch.randn(8, INPUTS), torch.randn(OUTPUTS, 8))
    x = torch.randn(16, INPUTS)
    check(x, weight)
    assert torch.equal(F.linear(x, weight), torch.stack([F.linear(row, weight) for row in x]))


WITH_A_BIAS = {
    "one row": lambda x, w, b: F.linear(x, w, b[None]),
    "each row": lambda x, w, b: torch.addmm(b.repeat(len(x), 1), x, w.t()),
    "one column": lambda x, w, b: torch.addmm(b[:, None], w, x.t()).t(),
    "each column": lambda x, w, b: torch.addmm(b.repeat(len(x), 1).t(), w, x.t()).t(),
    "factors": lambda x, w, b: torch.addmm(b / 4, -2 * x, w.t(), beta=4, alpha=-0.5),
    "addmv": lambda x, w, b: torch.stack([torch.addmv(b, w, row) for row in x]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.t()[None])[0],
}


@pytest.mark.parametrize("name", WITH_A_BIAS)
def test_a_bias_that_takes_the_inputs_mean_away(name):
    weight, mean = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0"), torch.randn(INPUTS)
    x, values = torch.randn(4, INPUTS) / 20 + mean, weight.dequantize()
    x[2] = torch.randn(INPUTS)
    bias = -values @ mean
    reference = x.double() @ values.double().t() + bias
    assert_within_contract(WITH_A_BIAS[name](x, weight, bias), reference)


def test_a_graph_judges_the_next_weight_at_an_address_by_its_own_values():
    memory = bytearray(2 * OUTPUTS * INPUTS)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % 64
    for size in 1e-3, 1:
        weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS) * size, "q8_0")
        [tiles], *rest = as_arguments(weight._storage, weight._geometry)
        tiles = torch.frombuffer(memory, dtype=torch.uint8, count=len(tiles), offset=start).copy_(
            tiles
        )
        x = mostly_unseen(2, weight.dequantize(), 0.05)
        y = torch.ops.packmul.linear([tiles], *rest, x, None)
        assert_within_contract(y, x.double() @ weight.dequantize(torch.float64).t())


def test_a_graph_keeps_what_it_has_measured_of_a_weight_with_additions(monkeypatch):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0", input_scale=2.0)
    arguments, used = as_arguments(weight._storage, weight._geometry), []
    monkeypatch.setattr(cpu, "linear", lambda x, weight, *_: used.append(weight) or x.clone())
    for _ in range(2):
        torch.ops.packmul.linear(*arguments, torch.randn(INPUTS), None)
    assert used[0] is used[1]
