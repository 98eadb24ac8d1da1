"""The error contract where Python adds to a kernel's product, and in traced graphs."""

from itertools import chain, combinations

import pytest
import torch
import torch.nn.functional as F

import packmul
from packmul._storage.operators import as_arguments
from packmul._storage.storage import Storage
from test_cancelling import INPUTS, OUTPUTS, assert_within_contract, check, mostly_unseen
from tiny_models import dense_twin

VIEWS = {
    "whole": lambda w: w,
    "rows": lambda w: w[16:100],
    "columns": lambda w: w[:, 256:],
    "every other row": lambda w: w[::2],
    "transposed": lambda w: w.t(),
}
ADDITIONS = "order", "scale", "adapter", "delta"


def weight_with(additions, dtype=torch.float32):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS, dtype=dtype), "int4")
    if "order" in additions:
        weight = weight.with_input_order(torch.randperm(INPUTS))
    if "scale" in additions:
        weight = weight.with_input_scale(torch.rand(INPUTS) + 0.5)
    if "adapter" in additions:
        weight.add_adapter("a", torch.randn(8, INPUTS), torch.randn(OUTPUTS, 8), 0.1)
    if "delta" in additions:
        weight += torch.randn(OUTPUTS, INPUTS, dtype=dtype) / 4
    return weight


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning", "ignore::packmul.FallbackWarning")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_row_keeps_its_bits_whatever_the_weight_carries(view, needs_gradient, dtype):
    for additions in chain.from_iterable(combinations(ADDITIONS, n) for n in range(1, 5)):
        weight = VIEWS[view](weight_with(additions, dtype))
        x = torch.randn(16, weight.shape[1], dtype=dtype, requires_grad=needs_gradient)
        bias = torch.randn(len(weight), dtype=dtype)
        check(x, weight)
        alone = torch.stack([F.linear(row, weight, bias) for row in x])
        for rows in x, x[:3], x.view(2, 8, -1):
            together = F.linear(rows, weight, bias).flatten(0, -2)
            assert torch.equal(together, alone[: len(together)]), additions


@pytest.mark.parametrize("view", ["whole", "columns", "transposed"])
@pytest.mark.parametrize("additions", [("order",), ("scale",), ("order", "scale")])
def test_a_bias_or_an_adapter_that_cancels_a_product_of_moved_inputs(view, additions):
    weight = VIEWS[view](weight_with(additions))
    values, mean = weight.dequantize(), torch.randn(weight.shape[1])
    x, bias = torch.randn(64, len(mean)) / 50 + mean, -values @ mean
    assert_within_contract(F.linear(x, weight, bias), x.double() @ values.double().t() + bias)
    weight.add_adapter("a", mean[None], bias[:, None], 1 / float(mean @ mean))
    check(x, weight)


WITH_A_BIAS = {
    "one row": lambda x, w, b: F.linear(x, w, b[None]),
    "each row": lambda x, w, b: torch.addmm(b.repeat(len(x), 1), x, w.t()),
    "one column": lambda x, w, b: torch.addmm(b[:, None], w, x.t()).t(),
    "each column": lambda x, w, b: torch.addmm(b.repeat(len(x), 1).t(), w, x.t()).t(),
    "factors": lambda x, w, b: torch.addmm(b / 4, -2 * x, w.t(), beta=4, alpha=-0.5),
    "addmv": lambda x, w, b: torch.stack([torch.addmv(b, w, row) for row in x]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.t()[None])[0],
    "batches": lambda x, w, b: F.linear(x.view(2, 2, -1), w, b.repeat(2, 1)).flatten(0, 1),
    "strided": lambda x, w, b: F.linear(x.view(2, 2, -1).transpose(0, 1), w, b).transpose(0, 1),
}


class Call(torch.nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x, bias):
        return self.function(x, self.weight, bias).reshape(len(x), -1)


TRACERS = {
    "eager": lambda module, inputs: module,
    "compile": lambda module, inputs: torch.compile(module, backend="aot_eager", fullgraph=True),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "decomposed": lambda *both: torch.export.export(*both).run_decompositions().module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", WITH_A_BIAS)
def test_a_bias_that_takes_the_inputs_mean_away(name, tracer):
    weight, mean = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0"), torch.randn(INPUTS)
    x, values = torch.randn(4, INPUTS) / 20 + mean, weight.dequantize()
    x[2] = torch.randn(INPUTS)
    inputs = x.requires_grad_(), (-values @ mean).requires_grad_()
    torch.compiler.reset()
    y = TRACERS[tracer](Call(WITH_A_BIAS[name], weight), inputs)(*inputs)
    reference = x.double() @ values.double().t() + inputs[1]
    assert_within_contract(y, reference)
    gradient = torch.randn_like(y)
    found, expected = (torch.autograd.grad(it, inputs, gradient) for it in (y, reference))
    assert_within_contract(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_biases_of_attention(is_compiled):
    layer, mean = torch.nn.MultiheadAttention(256, 4, batch_first=True).eval(), torch.randn(256)
    layer.in_proj_weight = torch.nn.Parameter(
        packmul.quantize(layer.in_proj_weight, "q8_0"), requires_grad=False
    )
    layer.in_proj_bias.data = -layer.in_proj_weight.dequantize() @ mean
    x = torch.randn(2, 3, 256) / 50 + mean
    expected = dense_twin(layer)(x, x, x)[0].flatten(0, 1)
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    assert_within_contract(layer(x, x, x)[0].flatten(0, 1), expected)


def test_an_input_gradient_that_is_small_where_the_input_scale_is():
    scale = torch.ones(INPUTS).index_fill(0, torch.tensor(0), 1e-4)
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0").with_input_scale(scale)
    check(mostly_unseen(64, weight.dequantize().t()[:1], 0), weight.t())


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
    arguments, x = as_arguments(weight._storage, weight._geometry), torch.randn(INPUTS)
    first = torch.ops.packmul.linear(*arguments, x, None)
    monkeypatch.setattr(Storage, "of_tiles", lambda *_: pytest.fail("the tiles were taken anew"))
    assert torch.equal(torch.ops.packmul.linear(*arguments, x, None), first)


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
def test_a_delta_that_cancels_one_row_changes_no_other():
    weight, x = packmul.quantize(torch.randn(OUTPUTS, INPUTS), "q8_0"), torch.randn(6, INPUTS)
    direction = F.normalize(torch.randn(INPUTS), dim=0)
    weight += -torch.outer(weight.dequantize() @ direction, direction)
    before = F.linear(x, weight)
    x[0] += 500 * direction
    check(x, weight)
    assert torch.equal(F.linear(x, weight)[1:], before[1:])
