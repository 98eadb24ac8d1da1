"""The sparse layers' results, against integer arithmetic and against PyTorch's own classes."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import packmul
from packmul.compat import sparse
from sparse_layers import (
    ORIGINALS,
    assert_same,
    both_kinds,
    both_schemes,
    engine,
    input_for,
    layer_of,
    quint8,
    random_layer,
    random_weight,
    reference,
    without_deprecations,
)

pytestmark = without_deprecations


def assert_static_is_right(layer, x, weight, bias):
    y = layer(x)
    assert (y.dtype, y.q_scale(), y.q_zero_point()) == (torch.quint8, layer.scale, layer.zero_point)
    exact = reference(x.int_repr(), x.q_scale(), x.q_zero_point(), weight, bias)
    steps = (exact / layer.scale + layer.zero_point).clamp(0, 255)
    assert_close(y.int_repr().double(), steps, rtol=0, atol=0.501)


def assert_dynamic_is_right(layer, x, weight, bias):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    zero_point = round(-low / scale)
    codes = ((x.double() / scale).round() + zero_point).clamp(0, 255)
    exact = reference(codes, scale, zero_point, weight, bias)
    assert_close(layer(x).double(), exact, rtol=0, atol=1e-6 * exact.abs().max().item())


@both_schemes
@pytest.mark.parametrize("zeros", [0, 0.8, 1])
@pytest.mark.parametrize("block", [(1, 4), (8, 1), (16, 1), (1, 1), (3, 5)], ids=str)
def test_results_and_weights_are_exact(block, zeros, per_row):
    weight, bias = random_weight(37, 131, block, zeros, per_row), torch.randn(37)
    static, dynamic = (layer_of(kind, weight, bias, block) for kind in ORIGINALS)
    for rows in 1, 19:
        assert_static_is_right(static, quint8(rows, 131), weight, bias)
        assert_dynamic_is_right(dynamic, torch.randn(rows, 131), weight, bias)
    assert_same(static._weight_bias(), (weight, bias, *block))
    assert_same((dynamic.weight(), dynamic.bias()), (weight, bias))


def test_the_largest_codes_do_not_saturate():
    codes = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 64)
    codes[:, 8:] = 0
    weight = torch._make_per_tensor_quantized_tensor(codes, 1.0, 0)
    layer = layer_of(sparse.Linear, weight)
    layer.scale = 255.0 * 16
    x = torch.quantize_per_tensor(torch.full((3, 64), 255.0), 1.0, 0, torch.quint8)
    assert_static_is_right(layer, x, weight, None)


@both_kinds
@both_schemes
def test_results_and_reprs_equal_pytorchs(kind, per_row):
    weight, bias, x = random_weight(per_row=per_row), torch.randn(40), input_for(kind, rows=33)
    original, name = ORIGINALS[kind]
    with engine(name):
        theirs = layer_of(original, weight, bias)
        expected, text = theirs(x), repr(theirs)
    ours = layer_of(kind, weight, bias)
    assert repr(ours) == text
    if kind is sparse.Linear:
        assert_same(ours(x), expected)
    else:
        assert_close(ours(x), expected, rtol=1e-5, atol=1e-5)


@both_kinds
@pytest.mark.parametrize("name", torch.backends.quantized.supported_engines)
def test_every_engine_gives_the_same(kind, name):
    weight, bias, x = random_weight(), torch.randn(40), input_for(kind)
    expected = layer_of(kind, weight, bias)(x)
    with engine(name):
        layer = layer_of(kind, weight, bias)
        assert_same((layer(x), layer.weight()), (expected, weight))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, :64],
        lambda x: x[1:, :, 3:67],
        lambda x: x[:, 1, ::2],
        lambda x: x[1:, 1:, 1::2],
        lambda x: x.transpose(0, 2)[:2, :5],
        lambda x: x[:2, :1, :64].expand(3, 2, 4, 64),
    ],
)
def test_any_rank_and_strides(view, grad_mode):
    weight, bias = random_weight(), torch.randn(40)
    with grad_mode():
        static, dynamic = (layer_of(kind, weight, bias) for kind in ORIGINALS)
        x = view(quint8(64, 5, 128))
        assert_static_is_right(static, x, weight, bias)
        values = view(quint8(64, 5, 128).dequantize())
        assert_same(dynamic(values), dynamic(values.reshape(-1, 64)).view(*x.shape[:-1], 40))


@both_kinds
@pytest.mark.parametrize(
    ("shape", "outputs"), [((0, 64), 40), ((2, 0, 64), 40), ((3, 0), 40), ((3, 64), 0)], ids=str
)
def test_empty_inputs_and_weights(kind, shape, outputs):
    layer = kind(shape[-1], outputs, 1, 4)
    y = layer(quint8(*shape) if kind is sparse.Linear else torch.randn(shape))
    assert_same(y.dequantize(), torch.zeros(*shape[:-1], outputs))
    layer.load_state_dict(layer.state_dict())


def test_a_row_whose_scale_is_zero_gives_its_bias():
    codes, scales = random_weight().int_repr(), torch.full((40,), 0.01, dtype=torch.float64)
    codes[7], scales[7] = 0, 0
    weight = torch._make_per_channel_quantized_tensor(codes, scales, torch.zeros(40).long(), 0)
    bias = torch.full((40,), 3.0)
    assert_static_is_right(layer_of(sparse.Linear, weight, bias), quint8(3, 64), weight, bias)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.abs() + 5,
        lambda x: -x.abs() - 5,
        lambda x: torch.full_like(x, 3),
        lambda x: x * 1e-30,
        lambda x: x * 1e36,
        lambda x: x.requires_grad_(),
    ],
)
def test_the_dynamic_range_covers_the_input_and_zero(change):
    weight = random_weight()
    layer = layer_of(sparse.dynamic.Linear, weight)
    assert_dynamic_is_right(layer, change(torch.randn(4, 64)), weight, None)


@pytest.mark.parametrize("value", [0, 1e-44])
def test_dynamic_input_without_a_range_gives_the_bias(value):
    layer = random_layer(sparse.dynamic.Linear)
    assert_same(layer(torch.full((3, 64), float(value))), layer.bias().expand(3, 40))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_dynamic_row_that_is_not_finite_shows_and_spoils_no_other(value):
    layer, x = random_layer(sparse.dynamic.Linear), torch.randn(5, 64)
    x[0, 9] = value
    y = layer(x)
    assert y[0].isnan().all()
    assert layer(x[0]).isnan().all()
    assert layer(torch.full_like(x, value)).isnan().all()
    assert_same(y[1:], layer(x[1:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_dynamic_layer_keeps_other_float_types(dtype):
    layer, x = random_layer(sparse.dynamic.Linear), torch.randn(5, 64, dtype=dtype)
    expected = layer(x.float()).to(dtype)
    assert_same(layer.to(dtype)(x), expected)


def test_a_graph_does_not_keep_the_dynamic_range_of_its_example():
    layer = random_layer(sparse.dynamic.Linear)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    traced = make_fx(layer)(torch.randn(5, 64))
    for x in torch.randn(5, 64), 9 * torch.rand(5, 64):
        assert_same((compiled(x), traced(x)), (layer(x), layer(x)))


@both_kinds
def test_a_new_layer(kind):
    with torch.device("meta"):
        layer = kind(10, 6, 8, 1)
    zeros = torch.quantize_per_tensor(torch.zeros(6, 10), 1.0, 0, torch.qint8)
    assert_same(layer._weight_bias(), (zeros, torch.zeros(6), 8, 1))
    assert kind(10, 6, 1, 4, bias=False).bias() is None
    assert (getattr(layer, "scale", 1.0), getattr(layer, "zero_point", 0)) == (1.0, 0)
    layer.set_weight_bias(random_weight(), None, 1, 4)
    assert (layer.in_features, layer.out_features) == (64, 40)


def test_packed_params_on_their_own():
    params, arguments = sparse.LinearPackedParams(), (random_weight(), torch.randn(40), 8, 1)
    assert params._weight_bias()[1:] == (None, 1, 4)
    params.set_weight_bias(*arguments)
    loaded = sparse.LinearPackedParams()
    loaded.load_state_dict(params.state_dict())
    assert_same(loaded._weight_bias(), arguments)
    assert loaded.dtype == torch.qint8
    assert loaded(arguments[1]) is arguments[1]
    assert "shape=[40, 64]" in repr(loaded)


def test_the_scale_and_zero_point_may_be_tensors():
    layer, x = random_layer(sparse.Linear), quint8(3, 64)
    expected = layer(x)
    layer.scale, layer.zero_point = torch.tensor([0.25]), torch.tensor([120])
    assert_same(layer(x), expected)


def test_only_the_packed_weight_is_held():
    params = layer_of(sparse.Linear, random_weight(512, 1024, zeros=0.9))._packed_params
    tensors = [*vars(params).values(), *params._parts[0], params._weight._tiles]
    sizes = {one.data_ptr(): one.nbytes for one in tensors if type(one) is torch.Tensor}
    assert params._weight.format == "sparse_int8"
    assert sum(sizes.values()) < 512 * 1024 / 3


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_no_memory_is_shared_with_the_caller(zeros):
    weight, bias, x = random_weight(zeros=zeros), torch.randn(40), quint8(3, 64)
    layer = layer_of(sparse.Linear, weight, bias)
    expected = weight.dequantize(), bias.clone(), layer(x)
    saved = layer.state_dict()["_packed_params._packed_params"]
    for given, its_bias in (weight, bias), (layer.weight(), layer.bias()), saved[:2]:
        given.untyped_storage().fill_(1)
        given.q_per_channel_scales().fill_(1)
        its_bias.fill_(1)
    assert_same((layer.weight().dequantize(), layer.bias(), layer(x)), expected)


@pytest.mark.parametrize("dtype", [torch.quint8, torch.float16, torch.int8], ids=str)
def test_other_weight_types_are_not_implemented(dtype):
    for kind in ORIGINALS:
        with pytest.raises(NotImplementedError, match="qint8"):
            kind(8, 8, 1, 4, dtype=dtype)
    with pytest.raises(NotImplementedError, match="qint8"):
        sparse.LinearPackedParams(dtype=dtype)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((-1, 8, 1, 4), "in_features"),
        ((8, 2.5, 1, 4), "out_features"),
        ((8, 8, 0, 4), "row_block_size"),
        ((8, 8, 1, None), "col_block_size"),
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises(packmul.Error, match=message):
        sparse.Linear(*sizes)


def per_tensor(*shape, scale=0.1, zero_point=0, dtype=torch.qint8):
    return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype)


def per_channel(zero_point=0, axis=0, dtype=torch.qint8):
    ranges = torch.ones(64), torch.full((64,), zero_point), axis
    return torch.quantize_per_channel(torch.randn(64, 64), *ranges, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"w": torch.randn(8, 8)}, "qint8 tensor.*float32"),
        (lambda: {"w": None}, "qint8 tensor.*NoneType"),
        (lambda: {"w": per_tensor(8, 8, dtype=torch.quint8)}, "qint8 tensor.*quint8"),
        (lambda: {"w": per_tensor(8)}, "matrix"),
        (lambda: {"w": per_tensor(8, 8, zero_point=1)}, "zero points must be 0"),
        (lambda: {"w": per_tensor(8, 8, scale=1e300)}, "finite"),
        (lambda: {"w": per_tensor(8, 8, scale=-1)}, "not negative"),
        (lambda: {"w": per_channel(zero_point=1)}, "zero points must be 0"),
        (lambda: {"w": per_channel(zero_point=0.0)}, "integer zero points"),
        (lambda: {"w": per_channel(axis=1)}, "each row"),
        (lambda: {"b": torch.zeros(7)}, r"shape \[8\], not \[7\]"),
        (lambda: {"b": torch.zeros(8).long()}, "float tensor"),
        (lambda: {"b": torch.zeros(8, device="meta")}, "no values"),
        (lambda: {"row_block_size": None}, "row_block_size"),
        (lambda: {"col_block_size": -4}, "col_block_size"),
    ],
)
def test_a_bad_weight_changes_nothing(change, message):
    layer = random_layer(sparse.Linear)
    before = repr(layer), layer._weight_bias()
    good = {"w": per_tensor(8, 8), "b": None, "row_block_size": 8, "col_block_size": 1}
    with pytest.raises(packmul.Error, match=message):
        layer.set_weight_bias(**good | change())
    assert_same((repr(layer), layer._weight_bias()), before)


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        (sparse.Linear, lambda: torch.randn(2, 64), "QuantStub"),
        (sparse.Linear, lambda: [1], "not list"),
        (sparse.Linear, lambda: per_tensor(2, 64), "not a torch.qint8"),
        (sparse.Linear, lambda: per_channel(dtype=torch.quint8), "one scale"),
        (sparse.Linear, lambda: quint8(2, 63), "63"),
        (sparse.Linear, lambda: quint8(0, 63), "63"),
        (sparse.Linear, lambda: per_tensor(2, 64, scale=0, dtype=torch.quint8), "scale"),
        (sparse.Linear, lambda: per_tensor(2, 64, zero_point=256, dtype=torch.quint8), "zero"),
        (sparse.Linear, lambda: quint8(), "dimension"),
        (sparse.dynamic.Linear, lambda: quint8(2, 64), "float tensor"),
        (sparse.dynamic.Linear, lambda: torch.ones(2, 64).long(), "float tensor"),
        (sparse.dynamic.Linear, lambda: torch.ones(2, 64, device="meta"), "no values"),
        (sparse.dynamic.Linear, lambda: torch.ones(2, 64).to_sparse(), "dense"),
        (sparse.dynamic.Linear, lambda: torch.ones(2, 63), "63"),
        (sparse.dynamic.Linear, lambda: torch.ones(()), "dimension"),
    ],
)
def test_bad_input(kind, make, message):
    with pytest.raises(packmul.Error, match=message):
        random_layer(kind)(make())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", 0.0),
        ("scale", 1e300),
        ("scale", math.nan),
        ("scale", None),
        ("zero_point", 256),
        ("zero_point", 1.5),
    ],
)
def test_a_bad_output_range(name, value):
    layer = random_layer(sparse.Linear)
    setattr(layer, name, value)
    with pytest.raises(packmul.Error, match=name.replace("_", ".")):
        layer(quint8(2, 64))


def test_importing_and_constructing_touch_nothing_deprecated(run_python):
    code = """
        import sys, warnings
        import torch

        warnings.simplefilter("error")
        for name in "torch.ao", *(name for name in sys.modules if name.startswith("torch.ao.")):
            sys.modules[name] = None
        del torch.ao
        import packmul.compat

        assert "packmul.compat.sparse" not in sys.modules
        print(packmul.compat.sparse.dynamic.Linear(8, 4, 1, 4))
        import packmul.compat.sparse.dynamic
    """
    assert "in_features=8" in run_python(code)
