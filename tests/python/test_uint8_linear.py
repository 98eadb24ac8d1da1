"""`uint8_linear` against sums in int64."""

import pytest
import torch

import packmul

RANGES = {"input_scale": 0.02, "input_zero_point": 117}


def codes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def make_weight(rows, columns, sparsity, block=(1, 4)):
    levels = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
    return packmul.sparsify(levels, block, sparsity, scale=(1 + torch.rand(rows)) / 1000)


def reference(x, weight, bias=0):
    levels, scales = packmul.int8_codes(weight)
    return ((x.long() - 117) @ levels.long().T) * scales.double() * 0.02 + bias


@pytest.fixture(params=[None, 0.8], ids=["int8", "sparse_int8"])
def weight(request):
    return make_weight(70, 1100, request.param)


@pytest.mark.parametrize("block", [(1, 4), (8, 1), (16, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("sparsity", [None, 0.6, 0.9, 1])
def test_rounds_the_exact_result(sparsity, block):
    weight, bias = make_weight(70, 1100, sparsity, block), torch.randn(70)
    for batch in [(), (2,), (3, 11), (0, 4), (150,)]:
        x = codes(*batch, 1100)
        expected = reference(x, weight, bias)
        floats = packmul.uint8_linear(x, weight, bias, **RANGES)
        torch.testing.assert_close(floats, expected.float())
        for relu in (False, True):
            y = packmul.uint8_linear(
                x, weight, bias, **RANGES, output_scale=0.1, output_zero_point=100, relu=relu
            )
            assert (y.dtype, y.shape) == (torch.uint8, (*batch, 70))
            assert ((y - (expected / 0.1 + 100).clamp(100 * relu, 255)).abs() < 0.501).all()


def test_views_strides_and_no_columns(weight):
    for view in (weight[9:50], weight[3:, 40:1090], weight.scaled(3), make_weight(4, 0, None)):
        x = codes(view.shape[1], 6).t()
        torch.testing.assert_close(
            packmul.uint8_linear(x, view, **RANGES), reference(x, view).float()
        )


@pytest.mark.parametrize("output_scale", [None, 0.1])
def test_compiles(weight, output_scale):
    def call(x, weight):
        return packmul.uint8_linear(x, weight, **RANGES, output_scale=output_scale)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for x in (codes(5, 1100), codes(9, 1100)):
        assert torch.equal(compiled(x, weight), call(x, weight))


def test_bad_input(weight):
    adapted = weight.clone()
    adapted.add_adapter("a", torch.ones(1, 1100), torch.ones(70, 1))
    for changes, message in [
        ({"input": torch.ones(1100)}, "torch.uint8 tensor, not torch.float32"),
        ({"input": codes(1099)}, "last size must be 1100"),
        ({"input": codes(70), "weight": weight.t()}, "transposed"),
        ({"weight": packmul.quantize(torch.ones(70, 1100), "f16")}, "sparse_int8, not f16"),
        ({"weight": adapted}, "delta or adapters"),
        ({"bias": torch.ones(3)}, r"shape \[70\]"),
        ({"bias": torch.full((70,), torch.nan), "output_scale": 1}, "bias holds NaN"),
        ({"input_scale": 0}, "input scale must be finite and above 0"),
        ({"output_scale": 1e-60}, "output scale must be finite and above 0"),
        ({"input_zero_point": 256}, "input zero point must be 0 to 255"),
        ({"output_zero_point": 0.5}, "output zero point must be 0 to 255"),
    ]:
        with pytest.raises(packmul.Error, match=message):
            packmul.uint8_linear(**{"input": codes(1100), "weight": weight, **RANGES} | changes)
