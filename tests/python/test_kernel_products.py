"""The transposed, the low-rank and the grouped product, against dense float64 PyTorch."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from packmul._native import Precision

import packmul
from accuracy import error
from packmul._base.tensors import native_matrix
from packmul.devices import cpu
from packmul.devices.weight import MatrixAdditions

ROWS, COLUMNS = 147, 512
BOUNDS = {"exact": 1e-5, "fast": 0.012}


@pytest.fixture(params=BOUNDS)
def bound(request):
    with packmul.precision(request.param):
        yield BOUNDS[request.param]


def weight_and_values(format):
    weight = packmul.quantize(torch.randn(ROWS, COLUMNS), format)._storage.weight
    return weight, cpu.dequantize(weight, torch.float32).double()


def adapters(rank):
    """Slices, as a view of a weight has them."""
    down, up = torch.randn(rank, COLUMNS + 9)[:, 9:], torch.randn(ROWS + 3, rank + 1)[3:, 1:]
    return down, up, torch.randn(2 * rank)[::2] / 4


def adapted(weight, term):
    return cpu.with_additions(weight, MatrixAdditions(slice(0, COLUMNS), None, None, term, None))


def test_transposed(format, bound):
    weight, values = weight_and_values(format)
    view, values = weight.slice(3, 140, 35, 400), values[3:143, 35:435]
    bias = torch.randn(400)
    for shape in [(140,), (2, 3, 140), (40, 140)]:
        x = torch.randn(shape)
        assert error(cpu.linear(x, view, bias, True), x.double() @ values + bias) < bound


@pytest.mark.parametrize("format", ["q4_k", "q8_0", "f16"])
@pytest.mark.parametrize("rank", [0, 4, 64])
def test_low_rank(format, rank, bound):
    weight, values = weight_and_values(format)
    down, up, gains = term = adapters(rank)
    merged = values + (up.double() * gains) @ down.double()
    bias = torch.randn(ROWS)
    for rows in [4, 20, 50]:
        x, gradient = torch.randn(rows, COLUMNS), torch.randn(rows, ROWS)
        y = cpu.linear(x, adapted(weight, term), bias)
        assert error(y, x.double() @ merged.T + bias) < bound
        y = cpu.linear(gradient, adapted(weight, term), None, True)
        assert error(y, gradient.double() @ merged) < bound


def test_results_have_the_dtype_of_the_input(dtype):
    weight, values = weight_and_values("q8_0")
    x = torch.randn(ROWS, 5, 4).to(dtype).permute(2, 1, 0)
    y = cpu.linear(x, weight, None, True)
    assert y.dtype == dtype
    assert error(y, x.double() @ values) < BOUNDS["fast"]


@pytest.mark.parametrize("name", ["linear", "transposed_linear"])
def test_the_output_is_filled_in_its_own_dtype_and_strides(name):
    weight, values = weight_and_values("q4_k")
    values = values.T if name == "linear" else values
    x = torch.randn(20, len(values)).bfloat16()
    whole = torch.zeros(values.shape[1], 40)
    out = whole[:, ::2].T

    def fill(out):
        getattr(weight, name)(native_matrix(x), None, native_matrix(out), Precision.exact, 1)

    fill(out)
    assert error(out, x.double() @ values) < BOUNDS["exact"]
    assert not whole[:, 1::2].any()
    with pytest.raises(packmul.Error, match="the output must be 20 x"):
        fill(out[1:])


def test_no_rows():
    weight, _ = weight_and_values("q4_k")
    assert cpu.linear(torch.empty(2, 0, ROWS), weight, None, True).shape == (2, 0, COLUMNS)
    y = cpu.linear(torch.empty(0, COLUMNS), adapted(weight, adapters(4)), None)
    assert y.shape == (0, ROWS)


STACKS = {
    "whole": lambda w: w,
    "the second half of each": lambda w: w[:, 24:],
    "some columns": lambda w: w[:, :, 40:200],
    "every other": lambda w: w[::2],
    "transposed": lambda w: w.mT,
}


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
@pytest.mark.parametrize("view", STACKS)
@pytest.mark.parametrize("has_additions", [False, True])
def test_all_experts_take_one_native_call(view, has_additions, bound, monkeypatch):
    stack = packmul.quantize(torch.randn(5, 48, 256), "q8_0")
    if has_additions:
        stack = stack.with_input_order(torch.randperm(256)).with_input_scale(torch.rand(256) + 0.5)
        stack += torch.randn(stack.shape) / 4
    stack = STACKS[view](stack)
    values = stack.dequantize().double()
    monkeypatch.setattr(cpu, "linear", lambda *_: pytest.fail("an expert ran by itself"))

    x, ends = torch.randn(30, stack.shape[2]), torch.tensor([3, 3, 22, 23, 28][: len(stack)])
    expected = torch.zeros(30, stack.shape[1], dtype=torch.float64)
    for start, end, matrix in zip([0, *ends], ends, values, strict=False):
        expected[start:end] = x[start:end].double() @ matrix.T
    assert error(torch._grouped_mm(x, stack.mT, ends.int()), expected) < bound
    x = torch.randn(len(stack), 3, stack.shape[2])
    assert error(torch.bmm(x, stack.mT), x.double() @ values.mT) < bound


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
def test_products_follow_a_change_and_keep_no_old_delta_alive():
    weight, x = packmul.quantize(torch.randn(ROWS, COLUMNS), "q8_0"), torch.randn(2, COLUMNS)
    before, change = F.linear(x, weight), torch.randn(ROWS, COLUMNS)
    weight += change
    assert error(F.linear(x, weight), before + x @ change.T) < BOUNDS["fast"]
    delta = weakref.ref(weight._storage.additions.delta.untyped_storage())
    weight -= change
    assert delta() is None
    assert torch.equal(F.linear(x, weight), before)
