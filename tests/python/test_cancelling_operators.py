"""The error contract where Python adds to a kernel's product, and in traced graphs."""

import pytest
import torch
import torch.nn.functional as F

import packmul
from packmul._storage.operators import as_arguments
from packmul.devices import cpu
from test_cancelling import INPUTS, OUTPUTS, assert_within_contract, check, mostly_unseen


@pytest.mark.parametrize("has_scale", [False, True])
def test_a_row_keeps_its_bits_with_adapters_on_reordered_inputs(has_scale):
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
        reused = torch.frombuffer(memory, dtype=torch.uint8, count=len(tiles), offset=start)
        x = mostly_unseen(2, weight.dequantize(), 0.05)
        y = torch.ops.packmul.linear([reused.copy_(tiles)], *rest, x, None)
        assert_within_contract(y, x.double() @ weight.dequantize(torch.float64).t())


def test_a_graph_keeps_what_it_has_measured_of_a_weight_with_additions(monkeypatch):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0", input_scale=2.0)
    arguments, used = as_arguments(weight._storage, weight._geometry), []
    monkeypatch.setattr(cpu, "linear", lambda x, weight, *_: used.append(weight) or x.clone())
    for _ in range(2):
        torch.ops.packmul.linear(*arguments, torch.randn(INPUTS), None)
    assert used[0] is used[1]


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
def test_a_delta_that_cancels_one_row_changes_no_other():
    weight, x = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0"), torch.randn(6, INPUTS)
    direction = F.normalize(torch.randn(INPUTS), dim=0)
    weight += -torch.outer(weight.dequantize() @ direction, direction)
    before = F.linear(x, weight)
    x[0] += 500 * direction
    check(x, weight)
    assert torch.equal(F.linear(x, weight)[1:], before[1:])
