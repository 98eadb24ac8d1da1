"""The error contract of docs/precision.md on the `device`, for every format."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import packmul
from accuracy import error
from device_weights import INPUTS, OUTPUTS, gaussian, pack, student_t

DTYPES = torch.float32, torch.bfloat16, torch.float16
ROW_COUNTS = 1, 3, 16, 70, 130
CASES = [(dtype, rows) for dtype in DTYPES for rows in ROW_COUNTS]


def linear_error(x, weight, values):
    y = F.linear(x.to(weight.device), weight)
    assert (y.dtype, y.device, type(y)) == (x.dtype, weight.device, torch.Tensor)
    return error(y, x.double() @ values.t())


def exact_bound(x, values, device, bias=None):
    if x.dtype == torch.float32:
        return 1e-5
    y = F.linear(x.to(device), values.to(x.dtype).to(device), bias)
    return 2 * error(y, F.linear(x.double(), values, None if bias is None else bias.cpu().double()))


def test_dequantize_and_lookups_give_the_reference_values(format, device):
    weight, values = gaussian(format, device)
    rows = torch.tensor([[82, 0, 17], [17, 48, 31]])
    for dtype in DTYPES:
        wanted = values.float().to(dtype)
        assert torch.equal(weight.dequantize(dtype).cpu(), wanted)
        assert torch.equal(weight[5:70, 41:599].dequantize(dtype).cpu(), wanted[5:70, 41:599])
        assert torch.equal(F.embedding(rows.to(device), weight.to(dtype)).cpu(), wanted[rows])


def test_exact_is_as_good_as_pytorch(format, device, exact):
    weight, values = gaussian(format, device)
    for dtype, rows in CASES:
        x = torch.randn(rows, INPUTS).to(dtype)
        assert linear_error(x, weight, values) <= exact_bound(x, values, device), (dtype, rows)


def test_exact_with_a_view_both_scales_and_a_bias(format, device, exact):
    weight, values = gaussian(format, device)
    scale = torch.rand(INPUTS) + 0.5
    weight = weight.scaled(0.75).with_input_scale(scale)[5:70, 41:599]
    values = (values * 0.75 / scale)[5:70, 41:599]
    for dtype, rows in zip(DTYPES * 2, (1, 3, 16, 70, 1, 3), strict=True):
        x, bias = torch.randn(rows, 558).to(dtype), (8 * torch.randn(65)).to(device, dtype)
        y = F.linear(x.to(device), weight, bias)
        reference = F.linear(x.double(), values, bias.cpu().double())
        assert error(y, reference) <= exact_bound(x, values, device, bias), (dtype, rows)


@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_the_transposed_product(format, device, mode):
    weight, values = gaussian(format, device)
    for dtype, rows in zip(DTYPES * 2, (1, 3, 16, 70, 16, 1), strict=True):
        x = torch.randn(rows, OUTPUTS).to(dtype)
        bound = 0.012 if mode == "fast" else exact_bound(x, values.t(), device)
        with packmul.precision(mode):
            assert linear_error(x, weight.t(), values.t()) <= bound, (dtype, rows)


def test_fast_on_gaussian_values(format, device):
    weight, values = gaussian(format, device)
    for dtype, rows in CASES:
        x = torch.randn(rows, INPUTS).to(dtype)
        assert linear_error(x, weight, values) <= 0.012, (dtype, rows)


def test_fast_on_heavy_tailed_activations(format, device):
    weight, values = gaussian(format, device)
    for place, (dtype, rows) in enumerate(CASES):
        a, b = torch.randn(2, rows, INPUTS)
        x = (F.silu(a) * b, F.relu(a), student_t(rows, INPUTS))[place % 3]
        assert linear_error(x.to(dtype), weight, values) <= 0.02, (dtype, rows)


def test_fast_on_heavy_tailed_weights(format, device):
    weight, values = pack(student_t(35, 512), format)
    weight = weight.to(device)
    for dtype, rows in CASES[::2]:
        x = torch.randn(rows, 512).to(dtype)
        assert linear_error(x, weight, values) <= 0.02, (dtype, rows)


def test_fast_on_outlier_channels(format, device):
    channels, dense = torch.randperm(512)[:8], torch.randn(3, 19, 512)
    factors = 20, 1000, 1000
    dense[:, :, channels] *= torch.tensor([1 / 20, 1 / 1000, 0]).view(3, 1, 1)
    weights, values = pack(dense, format)
    weights = weights.to(device)
    for place, (dtype, rows) in enumerate(CASES):
        x = torch.randn(rows, 512)
        x[:, channels] *= factors[kind := place % 3]
        assert linear_error(x.to(dtype), weights[kind], values[kind]) <= 0.02, (dtype, rows)


def test_nan_and_inf_stay_in_their_row(format, device):
    weight, _ = gaussian(format, device)
    for mode, rows in [("fast", 4), ("exact", 4), ("fast", 70)]:
        x = torch.randn(rows, INPUTS)
        x[1, 100], x[2, 700] = torch.nan, torch.inf
        with packmul.precision(mode):
            is_finite = F.linear(x.to(device), weight).cpu().isfinite().all(dim=1)
        assert is_finite.tolist() == [row not in (1, 2) for row in range(rows)]


def test_sums_beyond_float16_stay_finite(format, device):
    weight, values = gaussian(format, device)
    for rows in (1, 70):
        x = torch.randn(rows, INPUTS)
        x[:, 64:96] = 30000
        assert linear_error(x.half(), weight.scaled(2**-6), values / 64) <= 0.02


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("factor", [1e-7, 3e4])
def test_scales_may_take_a_weight_beyond_float16(device, factor, mode):
    weight, values = gaussian("q8_0", device)
    divisor = torch.full((INPUTS,), 1 / factor)
    for scaled, rows in itertools.product(
        (weight.scaled(factor), weight.with_input_scale(divisor)), (1, 130)
    ):
        x = (torch.randn(rows, INPUTS) * (1e4 if factor < 1 else 1e-3)).half()
        with packmul.precision(mode):
            assert linear_error(x, scaled, values * factor) <= 0.012


@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_rows_that_a_warp_takes_in_several_turns(format, device, mode):
    weight, values = gaussian(format, device, (17, 8448))
    for rows in (1, 3, 16):
        with packmul.precision(mode):
            found = linear_error(torch.randn(rows, 8448), weight, values)
        assert found <= (0.012 if mode == "fast" else 1e-5), rows


@pytest.mark.parametrize("shape", [(1030, 1024), (4500, 2304), (9000, 256)])
def test_weights_that_fill_a_gpu(device, shape):
    weight, values = gaussian("q4_k", device, shape)
    bias = torch.randn(shape[0]).bfloat16()
    for rows in (1, 5, 12, 30, 60, 100, 250, 512, 600):
        x = torch.randn(rows, shape[1]).bfloat16()
        y = F.linear(x.to(device), weight, bias.to(device))
        reference = F.linear(x.double(), values, bias.double())
        assert error(y, reference) <= 0.012, rows
        assert max(map(error, y.cpu(), reference)) <= 0.02, rows


def test_zeros_give_exactly_the_bias(format, device):
    weight, _ = gaussian(format, device)
    bias = torch.randn(OUTPUTS)
    for rows in (1, 70):
        y = F.linear(torch.zeros(rows, INPUTS, device=device), weight, bias.to(device))
        assert torch.equal(y.cpu(), bias.expand(rows, -1))


@pytest.mark.parametrize("rows", [1, 70])
def test_exact_holds_where_pytorch_may_round_float32(device, rows, exact):
    weight, values = gaussian("q4_k", device)
    down, up = torch.randn(4, INPUTS), torch.randn(OUTPUTS, 4)
    weight.add_adapter("style", down, up)
    values += up.double() @ down.double()
    torch.set_float32_matmul_precision("medium")
    try:
        assert linear_error(torch.randn(rows, INPUTS), weight, values) <= 1e-5
        assert linear_error(torch.randn(rows, OUTPUTS), weight.t(), values.t()) <= 1e-5
    finally:
        torch.set_float32_matmul_precision("highest")
