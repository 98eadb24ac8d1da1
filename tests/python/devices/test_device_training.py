"""Training's operands on the device, against the CPU's kernels."""

import copy

import pytest
import torch

import packmul
from accuracy import error
from device_weights import student_t, without_waiting
from packmul import operands
from packmul.operands import kernels
from packmul.operands.schemes import SCHEMES
from packmul.training import multiply, quantize_operand

pytestmark = pytest.mark.parametrize("fmt", [it for it in SCHEMES if not it.endswith("_row")])


@pytest.fixture
def on_cpu(monkeypatch):
    """Calls a function with the CPU's kernels, whatever PACKMUL_BACKEND says."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(operands, "_kernels_for", lambda *_: kernels)
            return function(*arguments, **options)

    return call


@pytest.mark.parametrize("options", [{}, {"seed": -(2**40), "scale_rule": "ceil", "first_row": 9}])
def test_codes_and_values_equal_the_cpus(fmt, options, dtype, device, on_cpu):
    for shape in (1, 1), (33, 1), (5, 17), (130, 259), (256, 1024), (0, 5):
        values = student_t(*shape).to(dtype)
        values[129:130, 200:201] = torch.inf
        ours = quantize_operand(values.to(device), fmt, along_columns=True, **options)
        theirs = on_cpu(quantize_operand, values, fmt, along_columns=True, **options)
        for found, expected in zip(ours, theirs, strict=True):
            assert torch.equal(found.codes.cpu(), expected.codes)
            decoded = found.dequantize(dtype).cpu(), on_cpu(expected.dequantize, dtype)
            torch.testing.assert_close(*decoded, rtol=0, atol=0, equal_nan=True)


def test_long_sums_are_exact(fmt, device):
    x, weight = (
        quantize_operand(torch.randn(8200, size).to(device), fmt, along_columns=True)[1]
        for size in (24, 40)
    )
    bias = torch.randn(40)
    expected = x.dequantize().cpu().double().t() @ weight.dequantize().cpu().double() + bias
    assert error(multiply(x, weight, transpose_a=True, bias=bias.to(device)), expected) <= 1e-5


def test_a_step_equals_the_cpus_and_never_waits(fmt, device, on_cpu):
    def step(layer, x, gradient):
        x = x.clone().requires_grad_()
        y = layer(x)
        return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), gradient)

    layer, inputs = torch.nn.Linear(300, 131), (torch.randn(70, 300), torch.randn(70, 131))
    packmul.prepare_training(layer, fmt)
    moved = copy.deepcopy(layer).to(device), *(it.to(device) for it in inputs)
    step(*moved)  # the first use checks the kernels
    with without_waiting(device):
        results = step(*moved)
    for found, expected in zip(results, on_cpu(step, layer, *inputs), strict=True):
        assert error(found, expected.detach().double()) <= 1e-5
