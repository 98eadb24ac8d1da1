"""The Python side of the CUDA kernels, with the real kernels on the emulator."""

import importlib.util
import itertools
import os
from types import SimpleNamespace

import pytest
import torch

import packmul
from accuracy import error
from device_weights import INPUTS, OUTPUTS, gaussian
from emulated_card import EmulatedCard
from packmul import operands, training
from packmul.devices import cuda, plain
from packmul.devices.cuda import engine
from packmul.devices.device_kernels import DeviceKernels
from packmul.devices.kernels import kernels_for
from packmul.devices.weight import DeviceWeight, MatrixAdditions

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    card = EmulatedCard()
    monkeypatch.setattr(cuda, "_open", lambda device: card)
    return card


def on_card(card, format):
    weight, values = gaussian(format, CPU)
    tiles = DeviceWeight.whole(weight._tiles, packmul.format_info(format), OUTPUTS, INPUTS, 1)
    return DeviceKernels(engine.CudaEngine(card), CPU), tiles, values


def test_each_format_passes_its_first_check(card, format):
    assert cuda.engine_for(GPU, packmul.format_info(format)) is not None
    assert (packmul.backend(GPU), packmul.backend(GPU).reason) == ("cuda", "")


@pytest.mark.parametrize("format", ["q4_k", "fp8", "sparse_int8"])
@pytest.mark.parametrize("rows", [1, 3, 200])
def test_a_view_with_a_bias_and_an_input_scale(card, format, rows, dtype, monkeypatch):
    monkeypatch.setattr(engine, "_SLAB_BYTES", 20_000)
    kernels, weight, values = on_card(card, format)
    view, values = weight.slice(5, 70, 256, 500), values[5:75, 256:756]
    x, bias, scale = torch.randn(1, rows, 500).to(dtype), torch.randn(70), torch.rand(500) + 0.5
    scaled = kernels.with_additions(view, MatrixAdditions(slice(0, 500), scale, None, None, None))
    y = kernels.linear(x, scaled, bias)
    assert y.dtype == dtype
    assert error(y, (x.double() / scale) @ values.t() + bias) <= 0.012
    assert error(kernels.linear(y, view, None, True), y.double() @ values) <= 0.012


def test_lookups_give_the_cpus_values(card, dtype):
    kernels, weight, values = on_card(card, "q6_k")
    indices = torch.tensor([[82, 0], [17, 17]], dtype=torch.int32)
    assert torch.equal(kernels.dequantize_rows(weight, indices, dtype), values.to(dtype)[indices])


@pytest.mark.parametrize("format", ["mxfp8", "mxint8", "nvfp4", "fp8", "fp8_tensor", "fp8_block"])
def test_operands_on_tensor_cores(card, format, monkeypatch):
    def mm(a, b, out_dtype):  # PyTorch has it for GPUs alone
        assert a.dtype == b.dtype == torch.bfloat16
        return a.to(out_dtype) @ b.to(out_dtype)

    gpu, values = operands.cuda.kernels_for.__wrapped__(GPU), torch.randn(140, 140)
    factors = [values.bfloat16(), *training.quantize_operand(values, format, along_columns=True)]
    exact = [factors[0].double(), *(it.dequantize().double() for it in factors[1:])]
    monkeypatch.setattr(torch, "mm", mm)
    for (i, transpose_a), (j, transpose_b) in itertools.product(
        [(0, False), (1, False), (2, True)], [(0, True), (1, True), (2, False)]
    ):
        sides = operands.Factors(factors[i], factors[j], transpose_a, transpose_b)
        product = gpu.on_tensor_cores(sides)
        assert (product is None) == (format == "fp8_block" and i + j > 0)
        a, b = exact[i].t() if transpose_a else exact[i], exact[j].t() if transpose_b else exact[j]
        assert product is None or error(product, a @ b) <= 1e-6


def idle(*arguments):
    pass


def failing(*arguments):
    raise RuntimeError("CUDA could not launch a kernel")


@pytest.mark.parametrize(
    ("name", "broken", "cause"),
    [
        ("decode", idle, "decoded values differ"),
        ("linear", idle, "a product of 1 x 8448 inputs differs"),
        ("linear", failing, "could not launch"),
    ],
)
def test_a_card_that_fails_its_check_gets_pytorchs_operators(card, name, broken, cause):
    card.kernels = SimpleNamespace(**{**vars(card.kernels), name: broken})
    with pytest.warns(RuntimeWarning, match=f"q5_k failed their check.*{cause}"):
        kernels = kernels_for.__wrapped__(CPU, packmul.format_info("q5_k"))
    assert kernels.engine is plain.engine
    assert packmul.backend(GPU).reason.endswith("failed its check here: q5_k")


@pytest.mark.parametrize("name", ["raise_amaxes", "quantize_operand"])
def test_training_kernels_that_fail_their_check_are_not_used(card, name):
    card.kernels = SimpleNamespace(**{**vars(card.kernels), name: idle})
    with pytest.warns(RuntimeWarning, match="operands failed their check.*differ from the CPU's"):
        assert operands.cuda.kernels_for.__wrapped__(GPU) is None


@pytest.mark.parametrize(
    ("capability", "loading", "reason"),
    [
        ((7, 0), None, "need compute capability 7.5, and this card has 7.0"),
        ((8, 6), ModuleNotFoundError(), "built without CUDA"),
        ((8, 6), ImportError("undefined symbol"), "undefined symbol"),
    ],
)
def test_the_reason_for_pytorchs_operators(capability, loading, reason, monkeypatch):
    def load(name):
        raise loading

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cuda, "import_module", load)
    monkeypatch.setattr(cuda, "_open", cuda._open.__wrapped__)
    assert packmul.backend(GPU) == "torch"
    assert reason in packmul.backend(GPU).reason


def test_the_kernels_load_without_a_driver_and_then_raise(run_python):
    if os.environ.get("PACKMUL_CUDA") != "ON" and not importlib.util.find_spec("packmul._cuda"):
        pytest.skip("packmul was built without nvcc")
    code = """
        import sys, packmul
        packmul.backend()
        assert "packmul._cuda" not in sys.modules
        from packmul import _cuda
        try:
            _cuda.architecture(0)
        except RuntimeError as error:
            print(error)
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES="").startswith("CUDA could not open the device: ")
