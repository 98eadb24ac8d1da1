"""`fast` where most of a result cancels, and a row's bits among others. The C++ tests have more."""

import pytest
import torch
import torch.nn.functional as F

import packmul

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


@pytest.mark.parametrize("rows", [3, 64])
def test_nf4s_levels_where_heavy_tails_crowd_the_weights_into_a_few(rows):
    values, x = torch.randn(OUTPUTS, 4096), torch.randn(rows, 4096).relu()
    check(x, packmul.quantize(torch.distributions.StudentT(4.0).sample(values.shape), "nf4"))
    values[:, ::64] *= 30
    x[:, ::64] = 0
    for inputs in (x, x * torch.randn_like(x).sign()):
        check(inputs, packmul.quantize(values, "nf4"))


def test_nf4_with_a_scale_a_row_keeps_the_bound_for_gaussian_inputs():
    weight, x = packmul.quantize(torch.randn(2048, 1024), "nf4_row"), torch.randn(64, 1024)
    reference = x.double() @ weight.dequantize(torch.float64).t()
    assert (F.linear(x, weight) - reference).norm() <= 0.012 * reference.norm()


@pytest.mark.parametrize("format", ["int2", "int3", "int4", "q2_k", "q3_k", "q4_0"])
def test_rows_with_a_short_period(format):
    weight = packmul.quantize(torch.randn(OUTPUTS, 4096), format)
    for period in (2, 4, 16):
        check(torch.randn(64, period).repeat(1, 4096 // period), weight)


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
