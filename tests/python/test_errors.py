"""Bad input gives a clear error, and unusual input works."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import packmul
from packmul import Error


@pytest.fixture
def weight():
    return packmul.quantize(torch.randn(48, 256), "q4_k")


def test_error_is_a_value_error():
    assert issubclass(Error, ValueError)


def test_an_unknown_format_lists_the_near_names():
    with pytest.raises(Error, match=r"q4k.*q4_k"):
        packmul.quantize(torch.randn(1, 256), "q4k")


@pytest.mark.parametrize("name", [None, 4, "", "q4_k\0", "\ud800", "é" * 100], ids=ascii)
def test_a_format_that_is_no_name(name):
    with pytest.raises(Error, match="format"):
        packmul.format_info(name)


def test_an_unknown_back_end(run_python):
    code = """
        import packmul
        try:
            packmul.backend()
        except packmul.Error as error:
            print(error)
    """
    assert "abacus" in run_python(code, PACKMUL_BACKEND="abacus")


def test_an_unknown_precision():
    with pytest.raises(Error, match="'fast' or 'exact', not 'slow'"):
        packmul.set_precision("slow")
    with pytest.raises(Error, match="not None"), packmul.precision(None):
        pass


def test_a_byte_count_that_does_not_fit():
    with pytest.raises(Error, match="takes 288 bytes, not 287"):
        packmul.from_blocks(bytes(287), "q4_k", (2, 256))


def test_a_row_length_that_does_not_fit_names_formats_that_do():
    with pytest.raises(Error, match=r"blocks of 256.*4 x 576.*q4_0"):
        packmul.quantize(torch.randn(4, 576), "q4_k")
    with pytest.raises(Error, match=r"blocks of 32.*48 of shape \[3, 16\]"):
        packmul.from_blocks(bytes(18), "q4_0", (3, 16))


@pytest.mark.parametrize(
    "shape", [(), (-1, -1, 32), (2**40, 32), (2**70, 32), (1.0, 32), 32], ids=str
)
def test_an_impossible_shape(shape):
    with pytest.raises(Error, match="from_blocks"):
        packmul.from_blocks(bytes(18), "q4_0", shape)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (torch.zeros(18, dtype=torch.int8), "uint8"),
        (torch.zeros(18).numpy(), "uint8"),
        (torch.zeros(18, dtype=torch.uint8, device="meta"), "meta"),
        ([0] * 18, "list"),
    ],
)
def test_blocks_that_are_not_bytes(raw, message):
    with pytest.raises(Error, match=message):
        packmul.from_blocks(raw, "q4_0", (1, 32))


@pytest.mark.parametrize(("value", "name"), [(torch.nan, "NaN"), (-torch.inf, "Inf")])
@pytest.mark.parametrize("format", packmul.formats())
def test_nan_or_inf_in_a_weight(format, value, name):
    values = torch.randn(40, 512)
    values[33, 300] = value
    with pytest.raises(Error, match=f"{name} at row 33, column 300"):
        packmul.quantize(values, format)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.zeros(2, 32, dtype=torch.int32), "int32"),
        (torch.zeros(2, 32, device="meta"), "meta"),
        (torch.zeros(2, 32).to_sparse(), "sparse"),
        (torch.zeros(()), "dimension"),
        (torch.zeros(2, 32).numpy(), "ndarray"),
    ],
)
def test_a_weight_that_cannot_be_quantized(values, message):
    with pytest.raises(Error, match=message):
        packmul.quantize(values, "q8_0")


BAD_CALLS = {
    "input size": (lambda w: F.linear(torch.ones(3, 255), w), r"48 x 256.*\[3, 255\]"),
    "scalar input": (lambda w: F.linear(torch.ones(()), w), "48 x 256"),
    "bias size": (lambda w: F.linear(torch.ones(256), w, torch.ones(47)), r"bias.*\[47\]"),
    "mm size": (lambda w: torch.ones(3, 255) @ w.t(), r"\[3, 255\] by \[256, 48\]"),
    "addmm bias": (lambda w: torch.addmm(torch.ones(47), torch.ones(3, 256), w.t()), "bias"),
    "input device": (lambda w: F.linear(torch.ones(256, device="meta"), w), "input is on meta"),
    "weight device": (lambda w: F.linear(torch.ones(256), w.to("meta")), "weight is on meta"),
    "bias device": (
        lambda w: F.linear(torch.ones(256), w, torch.ones(48, device="meta")),
        "bias is on meta",
    ),
    "mm device": (lambda w: torch.ones(3, 256, device="meta") @ w.t(), "input is on meta"),
    "input dtype": (lambda w: F.linear(torch.ones(256).double(), w), "float64"),
    "bias dtype": (lambda w: F.linear(torch.ones(256), w, torch.ones(48).int()), "int32"),
    "sparse input": (lambda w: F.linear(torch.ones(3, 256).to_sparse(), w), "sparse"),
    "large index": (lambda w: F.embedding(torch.tensor([48]), w), "index 48"),
    "negative index": (lambda w: F.embedding(torch.tensor([-1]), w), "index -1"),
    "index dtype": (lambda w: F.embedding(torch.ones(1), w), "float32"),
    "index device": (lambda w: F.embedding(torch.tensor([0], device="meta"), w), "meta"),
    "copy size": (lambda w: w.copy_(torch.ones(47, 256)), r"\[47, 256\] into \[48, 256\]"),
    "beyond the end": (lambda w: w.as_strided((49, 256), (256, 1)), "beyond"),
    "part of a block": (lambda w: w[:, :100].to_blocks(), "cut through"),
    "transposed blocks": (lambda w: w.t().to_blocks(), "transposed"),
    "dense blocks": (lambda w: packmul.to_blocks(w.dequantize()), "must be packed"),
    "from meta": (lambda w: w.to("meta").to("cpu"), "no data"),
    "dlpack": (torch.from_dlpack, "no dense memory"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_call_that_does_not_fit_the_weight(weight, name, grad_mode):
    call, message = BAD_CALLS[name]
    with grad_mode(), pytest.raises(Error, match=message):
        call(weight)


def test_a_failed_quantize_model_leaves_the_model_usable():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    model[1].weight.data[0, 0] = torch.nan
    x = torch.randn(2, 256)
    before = model(x)
    with pytest.raises(Error, match="NaN"):
        packmul.quantize_model(model, "q8_0", pure=True)
    torch.testing.assert_close(model(x), before, rtol=0, atol=0.03, equal_nan=True)


def test_an_empty_batch(format, dtype):
    weight = packmul.quantize(torch.randn(48, 256), format)
    y = F.linear(torch.empty(0, 256, dtype=dtype), weight)
    assert (y.shape, y.dtype) == ((0, 48), dtype)


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("rows", [1, 5, 130])
def test_zero_rows_and_zero_weights_give_exactly_the_bias(format, mode, rows):
    weight = packmul.quantize(torch.randn(48, 256), format)
    zeros = packmul.quantize(torch.zeros(48, 256), format)
    x, bias = torch.randn(rows, 256), torch.randn(48)
    with packmul.precision(mode):
        assert torch.equal(F.linear(x, zeros, bias), bias.expand(rows, 48))
        x[0] = 0
        assert torch.equal(F.linear(x, weight, bias)[0], bias)
