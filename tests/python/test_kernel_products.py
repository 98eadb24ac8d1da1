"""The transposed and the low-rank product, against dense float64 PyTorch."""

import pytest
import torch
from packmul._native import Precision

import packmul
from accuracy import error
from packmul._base.tensors import native_matrix
from packmul.devices import cpu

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


def test_transposed(format, bound):
    weight, values = weight_and_values(format)
    view, values = weight.slice(3, 140, 35, 400), values[3:143, 35:435]
    bias = torch.randn(400)
    for shape in [(140,), (2, 3, 140), (40, 140)]:
        x = torch.randn(shape)
        assert error(cpu.transposed_linear(x, view, bias), x.double() @ values + bias) < bound


@pytest.mark.parametrize("format", ["q4_k", "q8_0", "f16"])
@pytest.mark.parametrize("rank", [0, 4, 64])
def test_low_rank(format, rank, bound):
    weight, values = weight_and_values(format)
    down, up, gains = term = adapters(rank)
    merged = values + (up.double() * gains) @ down.double()
    bias = torch.randn(ROWS)
    for rows in [4, 20, 50]:
        x, gradient = torch.randn(rows, COLUMNS), torch.randn(rows, ROWS)
        y = cpu.low_rank_linear(x, weight, bias, *term)
        assert error(y, x.double() @ merged.T + bias) < bound
        y = cpu.transposed_low_rank_linear(gradient, weight, None, *term)
        assert error(y, gradient.double() @ merged) < bound


def test_results_have_the_dtype_of_the_input(dtype):
    weight, values = weight_and_values("q8_0")
    x = torch.randn(ROWS, 5, 4).to(dtype).permute(2, 1, 0)
    y = cpu.transposed_linear(x, weight, None)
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
    assert cpu.transposed_linear(torch.empty(2, 0, ROWS), weight, None).shape == (
        2,
        0,
        COLUMNS,
    )
    y = cpu.low_rank_linear(torch.empty(0, COLUMNS), weight, None, *adapters(4))
    assert y.shape == (0, ROWS)
