"""`fast` where rounding errors would follow a pattern that the weight shares, and so add up.

Rows are made to cancel by every degree, so that some lie just where the check lets them pass.
"""

import math

import pytest
import torch
import torch.nn.functional as F

import packmul

INPUTS, ROWS = 2048, 48
TIME = torch.arange(INPUTS)
SHARES = torch.logspace(-2.3, 0, ROWS)[:, None]


def cosines(bins):
    return torch.cos(math.pi / INPUTS * (TIME.double() + 0.5) * bins[:, None]).float()


def walsh(indices):
    common = indices[:, None] & TIME
    return 1.0 - 2 * (sum(common >> bit & 1 for bit in range(11)) % 2)


def with_parallel_columns(columns, size):
    values = torch.randn(256, INPUTS)
    for first in (0, 1):
        part = values[:, columns][:, first::2]
        part.copy_(size * torch.randn(256, 1) * torch.randn(part.shape[1]))
    return values


WEIGHTS = {
    "a band of cosines": lambda: cosines(torch.arange(384, 448)),
    "cosines with short periods": lambda: cosines(torch.arange(0, INPUTS, 16)),
    "cosines among random rows": lambda: torch.cat(
        [torch.randn(64, INPUTS), cosines(torch.arange(0, INPUTS, 32))]
    ),
    "noisy cosines": lambda: cosines(torch.arange(384, 512)) + 0.003 * torch.randn(128, INPUTS),
    "walsh": lambda: 0.6 * walsh(torch.arange(128)) + 0.23 * walsh(torch.arange(128, 256)),
    "nearly rank 1": lambda: (
        torch.randn(256, 1) * torch.randn(INPUTS) + 0.2 * torch.randn(256, INPUTS)
    ),
    "nearly equal rows": lambda: torch.randn(INPUTS) + 0.03 * torch.randn(256, INPUTS),
    "a few in one span": lambda: (
        torch.randn(256, INPUTS)
        * torch.where((torch.arange(256)[:, None] >= 4) & (TIME < 256), 0.01, 1)
    ),
    "positive": lambda: torch.randn(128, INPUTS) + 3,
    "block diagonal": lambda: torch.block_diag(*torch.randn(INPUTS // 256, 4, 256)),
    "a span of rank 2": lambda: with_parallel_columns(slice(256), 1),
    "loud parallel columns": lambda: with_parallel_columns(slice(0, INPUTS, 32), 20),
}


def patterns(values):
    own = values[torch.randint(len(values), (ROWS,))]
    own = own / own.abs().amax(1, keepdim=True)
    periods, phases = torch.randint(3, 33, (ROWS, 1)), 7 * torch.rand(ROWS, 1)
    return {
        "periodic": torch.sin(2 * math.pi * TIME / periods + phases),
        "cosines": cosines(32 * torch.randint(64, (ROWS,))),
        "tiled": torch.randn(ROWS, 16).repeat(1, INPUTS // 16),
        "walsh": walsh(torch.randint(INPUTS, (ROWS,))),
        "runs": torch.randn(ROWS, INPUTS // 64).repeat_interleave(64, 1),
        "integers": torch.randint(5, (ROWS, INPUTS)).float(),
        "one span": torch.randn(ROWS, INPUTS) * (TIME < 256),
        "a row, cubed": own**3,
        "a row, folded": torch.sin(40 * torch.rand(ROWS, 1) * own),
    }


def seen_directions(values):
    _, sizes, directions = torch.linalg.svd(values, full_matrices=False)
    return directions[sizes > 0.02 * sizes[0]]


def cancelled(x, directions):
    """What the weight sees of each row is replaced by a random part of its own size."""
    seen = torch.randn(ROWS, len(directions)) @ directions * x.std(1, keepdim=True)
    return x - x @ directions.t() @ directions + SHARES[torch.randperm(ROWS)] * seen


def assert_within_contract(multiply, x, values, name):
    reference = x.double() @ values.double().t()
    # Where float32 itself fails, so may `fast`.
    floor = 3e-5 * x.norm(dim=1) * values.norm() / math.sqrt(values.shape[1])
    allowed = (0.02 * reference.norm(dim=1)).maximum(floor)

    few = torch.cat([multiply(part) for part in x.split(16)])
    assert ((few - reference).norm(dim=1) <= allowed).all(), name
    errors = (multiply(x) - reference).norm(dim=1)
    assert (errors <= 2 * allowed).all(), name
    assert errors.norm() <= allowed.norm(), name
    # A call that repeats the worst row has no better input to make up for it.
    worst = (errors / allowed).argmax()
    errors = (multiply(x[worst].repeat(ROWS, 1)) - reference[worst]).norm(dim=1)
    assert (errors <= 2 * allowed[worst]).all(), name
    assert errors.norm() <= math.sqrt(ROWS) * allowed[worst], name


@pytest.mark.parametrize("format", ["int4", "q2_k", "q2_0", "nf4", "fp8", "f16"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_patterns_in_the_inputs_meet_patterns_in_the_weight(kind, format):
    weight = packmul.quantize(WEIGHTS[kind](), format)
    values = weight.dequantize()
    directions = seen_directions(values)
    for name, x in patterns(values).items():
        for rows in (x, cancelled(x, directions)):
            assert_within_contract(lambda part: F.linear(part, weight), rows, values, name)


@pytest.mark.parametrize("kind", ["a band of cosines", "cosines with short periods", "walsh"])
def test_so_they_do_in_an_input_gradient(kind):
    weight = packmul.quantize(WEIGHTS[kind]().t().contiguous(), "f16")
    values = weight.dequantize().t()
    directions = seen_directions(values)
    for name, x in patterns(values).items():
        for rows in (x, cancelled(x, directions)):
            assert_within_contract(lambda part: part @ weight, rows, values, name)


@pytest.mark.parametrize("format", ["q4_0", "int8", "sparse_int8"])
def test_inputs_whose_nearest_bytes_all_err_towards_what_the_weight_sees(format):
    weight = packmul.quantize(torch.randn(128, INPUTS), format)
    values = weight.dequantize()
    directions = seen_directions(values)
    x = cancelled(torch.randn(ROWS, INPUTS), directions)
    x = (x * 120 / x.abs().amax(1, keepdim=True)).round()
    x += 0.49 * (torch.randn(ROWS, len(directions)) @ directions).sign()
    x[:, ::256], x[:, 1::256] = 127, 0
    assert_within_contract(lambda part: F.linear(part, weight), x, values, format)


@pytest.mark.parametrize("format", ["q5_0", "q8_0", "int2", "q2_0", "mxfp4"])
def test_weights_on_a_tie_give_the_outputs_no_common_error(format):
    time = torch.arange(8192)
    # mxfp4 is rounded only in groups that are far smaller than their neighbours.
    sizes = torch.where(time // 32 % 4 == 0, 0.07, 1)
    weight = packmul.quantize(torch.randn(2048, len(time)) * sizes, format)
    values = weight.dequantize(torch.float64)
    for period in (1, 2, 4, 8):
        x = torch.cos(2 * math.pi * time / period + 0.7).repeat(ROWS, 1)
        errors = F.linear(x, weight)[0] - values @ x[0].double()
        # A panel's random numbers repeat every 64 outputs, so only 64 errors are independent.
        errors = errors.view(-1, 64).mean(0)
        assert errors.mean().abs() <= 4 * errors.std() / math.sqrt(len(errors)), period


def with_adapter(down, up, is_gradient=False):
    if is_gradient:
        down, up = up.t().contiguous(), down.t().contiguous()
    weight = packmul.quantize(1e-6 * torch.randn(len(up), down.shape[1]), "q8_0")
    values = weight.dequantize(torch.float64) + up.double() @ down.double()
    weight.add_adapter("adapter", down, up, 1.0)
    if is_gradient:
        return lambda part: part @ weight, values.t()
    return lambda part: F.linear(part, weight), values


@pytest.mark.parametrize("rank", [1, 8])
def test_patterns_meet_in_an_adapter(rank):
    tiled = torch.randn(rank, 16).repeat(1, INPUTS // 16)
    for down in (tiled, cosines(128 * torch.arange(1, rank + 1))):
        multiply, values = with_adapter(down, torch.randn(256, rank))
        directions = seen_directions(down)
        for name, x in patterns(down).items():
            for rows in (x, cancelled(x, directions)):
                assert_within_contract(multiply, rows, values, name)


def test_ranks_that_an_input_excites_cancel_on_the_way_up():
    down, up = torch.randn(1, INPUTS), torch.randn(256, 1)
    others = -up + 0.03 * torch.randn(256, 1)
    multiply, values = with_adapter(
        torch.cat([down, 1.37 * down]), torch.cat([up, others / 1.37], 1)
    )
    assert_within_contract(multiply, down + SHARES * torch.randn(ROWS, INPUTS), values, "")


@pytest.mark.parametrize("rank", [1, 16, 64])
@pytest.mark.parametrize("is_gradient", [False, True])
def test_ranks_that_are_parallel_err_together(rank, is_gradient):
    for first in (torch.randn(1, 16).repeat(1, INPUTS // 16), torch.randn(1, INPUTS)):
        signs = torch.randn(rank, 1).sign()
        down, up = signs * first, torch.randn(256, 1) * signs.t()
        multiply, values = with_adapter(down, up, is_gradient)
        for name, x in patterns(down).items():
            assert_within_contract(multiply, cancelled(x, seen_directions(down)), values, name)


@pytest.mark.parametrize("rank", [2, 64])
def test_parallel_ranks_cancel_on_the_way_up(rank):
    for share in (0.01, 0.03, 0.06, 0.1, 0.2, 0.4) * 4:
        sizes = torch.tensor([1, share - 1]).repeat(rank // 2)
        down, up = torch.randn(INPUTS).repeat(rank, 1), torch.randn(256, 1) * sizes
        multiply, values = with_adapter(down, up)
        x = torch.randn(ROWS, INPUTS) + torch.randn(ROWS, 1) * down[0]
        assert_within_contract(multiply, x, values, share)
