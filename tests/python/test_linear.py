"""Products and lookups, against float64 PyTorch on the dequantized weight."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import packmul
from accuracy import error

OUTPUTS, INPUTS = 83, 768
ROW_COUNTS = [1, 5, 19, 130]


def linear_error(x, weight):
    y = F.linear(x, weight)
    assert y.dtype == x.dtype
    return error(y, F.linear(x.double(), weight.dequantize(torch.float64)))


def student_t(*shape):
    return torch.distributions.StudentT(3.0).sample(shape)


def assert_near(y, reference):
    assert type(y) is torch.Tensor
    assert_close(y, reference, rtol=1e-4, atol=1e-3)


@pytest.fixture
def weight():
    return packmul.quantize(torch.randn(48, 256), "q4_k")


# The error contract


def test_exact_is_as_good_as_pytorch(format, dtype, exact):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for rows in ROW_COUNTS:
        x = torch.randn(rows, INPUTS).to(dtype)
        reference = F.linear(x.double(), weight.dequantize(torch.float64))
        pytorch_error = error(F.linear(x, weight.dequantize(dtype)), reference)
        assert linear_error(x, weight) <= (1e-5 if dtype == torch.float32 else 2 * pytorch_error)


def test_fast_on_gaussian_values(format, dtype):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for rows in ROW_COUNTS:
        assert linear_error(torch.randn(rows, INPUTS).to(dtype), weight) <= 0.012


def test_fast_on_heavy_tailed_activations(format, dtype):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for rows in ROW_COUNTS:
        a, b = torch.randn(2, rows, INPUTS)
        for x in (F.silu(a) * b, F.relu(a), student_t(rows, INPUTS)):
            assert linear_error(x.to(dtype), weight) <= 0.02


def test_fast_on_heavy_tailed_weights(format, dtype):
    weight = packmul.quantize(student_t(OUTPUTS, INPUTS), format)
    for rows in ROW_COUNTS:
        assert linear_error(torch.randn(rows, INPUTS).to(dtype), weight) <= 0.02


@pytest.mark.parametrize("factor", [20, 1000])
def test_fast_on_outlier_channels(format, dtype, factor):
    channels = torch.randperm(INPUTS)[:8]
    for shrink in (0, 1 / factor):
        values = torch.randn(OUTPUTS, INPUTS)
        values[:, channels] *= shrink
        weight = packmul.quantize(values, format)
        for rows in ROW_COUNTS:
            x = torch.randn(rows, INPUTS)
            x[:, channels] *= factor
            assert linear_error(x.to(dtype), weight) <= 0.02


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_and_inf_stay_in_their_row(format, mode, value):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS), format)
    for rows in ROW_COUNTS:
        x = torch.randn(rows, INPUTS)
        x[rows // 2, 100] = value
        with packmul.precision(mode):
            is_finite = F.linear(x, weight).isfinite().all(dim=1)
        assert is_finite.tolist() == [row != rows // 2 for row in range(rows)]


def test_sums_beyond_float16_stay_finite(format):
    weight = packmul.quantize(torch.randn(OUTPUTS, INPUTS) * 0.02, format)
    for rows in ROW_COUNTS:
        x = torch.randn(rows, INPUTS)
        x[:, 64:96] = 3000
        assert linear_error(x.half(), weight) <= 0.02


@pytest.mark.parametrize("backend", packmul.backends())
def test_the_variable_chooses_the_back_end(backend, run_python):
    code = """
        import json, packmul, torch
        from packmul.bench.weights import pack_like
        torch.manual_seed(0)
        worst = {"fast": [], "exact": []}
        for format in packmul.formats():
            weight = pack_like(torch.randn(83, 768), format)
            for x in torch.randn(136, 768).split([1, 5, 130]):
                reference = x.double() @ weight.dequantize(torch.float64).t()
                for mode, errors in worst.items():
                    with packmul.precision(mode):
                        y = torch.nn.functional.linear(x, weight)
                    errors.append(((y - reference).norm() / reference.norm()).item())
        print(json.dumps({"backend": packmul.backend(), **worst}))
    """
    result = json.loads(run_python(code, PACKMUL_BACKEND=backend))
    assert result["backend"] == backend
    assert all(error <= 0.012 for error in result["fast"])
    assert all(error <= 1e-5 for error in result["exact"])


# Inputs of every kind

INPUT_LAYOUTS = {
    "vector": lambda: torch.randn(256),
    "4-D": lambda: torch.randn(2, 1, 3, 256),
    "transposed": lambda: torch.randn(256, 5).t(),
    "stepped": lambda: torch.randn(6, 513)[::2, 1::2],
    "permuted": lambda: torch.randn(3, 2, 256).transpose(0, 1),
    "expanded rows": lambda: torch.randn(256).expand(2, 3, 256),
    "expanded columns": lambda: torch.randn(3, 1).expand(3, 256),
    "empty": lambda: torch.randn(2, 0, 256),
    "lazily negated": lambda: torch.randn(3, 256, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
def test_any_rank_and_strides(weight, layout, grad_mode, exact, forbid_dequantize):
    x, bias = INPUT_LAYOUTS[layout](), torch.randn(96, requires_grad=True)[::2]
    reference = x @ weight.dequantize().t()
    forbid_dequantize()
    with grad_mode():
        assert_near(F.linear(x, weight, bias), reference + bias)
        assert_near(x @ weight.T, reference)


def test_input_weight_and_bias_may_differ_in_dtype(weight, dtype, grad_mode, exact):
    x, bias = torch.randn(3, 256).to(dtype), torch.randn(48).half().requires_grad_()
    reference = F.linear(x.float(), weight.dequantize(), bias.float()).to(dtype)
    with grad_mode():
        y = F.linear(x, weight.bfloat16(), bias)
    assert_close(y, reference, rtol=1e-2, atol=1e-3)


PRODUCTS = {
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "out": lambda x, w, b: F.linear(x, w, b, out=torch.empty(0)),
    "scalar bias": lambda x, w, b: F.linear(x, w, b[0]),
    "matrix bias": lambda x, w, b: F.linear(x[None], w, x[:, :48]),
    "operator": lambda x, w, b: torch.ops.aten.linear.default(x, w, b),
    "mm": lambda x, w, b: x.mm(w.t()),
    "mv": lambda x, w, b: w @ x[0],
    "on the left": lambda x, w, b: torch.addmm(b[:, None], w, x.t()),
    "not transposed": lambda x, w, b: torch.addmm(x, x[:, :48], w),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "alpha and beta": lambda x, w, b: torch.addmm(b, x, w.t(), alpha=0.5, beta=-2),
    "beta of zero": lambda x, w, b: torch.addmm(b * torch.nan, x, w.t(), beta=0),
    "row slice": lambda x, w, b: F.linear(x, w[5:38], b[5:38]),
    "column slice": lambda x, w, b: F.linear(x[:, 7:201], w[:, 7:201], b),
    "no columns": lambda x, w, b: F.linear(x[:, :0], w[:, :0], b),
    "no rows": lambda x, w, b: F.linear(x, w[:0]),
    "chunk": lambda x, w, b: F.linear(x, w.chunk(3)[2]),
    "expert": lambda x, w, b: F.linear(x, w.view(4, 12, 256)[3]),
    "experts": lambda x, w, b: x.view(2, 3, 256) @ w.view(2, 24, 256).mT,
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_are_fused(weight, product, grad_mode, exact, forbid_dequantize):
    x, bias = torch.randn(6, 256), torch.randn(48)
    reference = PRODUCTS[product](x, weight.dequantize(), bias)
    forbid_dequantize()
    with grad_mode():
        assert_near(PRODUCTS[product](x, weight, bias), reference)


def test_conv1d_weight_is_fused(grad_mode, exact, forbid_dequantize):
    packed = packmul.quantize(torch.randn(256, 40).t(), "q4_k").t()
    weight = torch.nn.Parameter(packed, requires_grad=False)
    x, bias = torch.randn(3, 256), torch.nn.Parameter(torch.randn(40))
    reference = torch.addmm(bias, x, weight.dequantize())
    forbid_dequantize()
    with grad_mode():
        assert_near(torch.addmm(bias, x, weight), reference)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
def test_embedding_decodes_only_its_rows(weight, dtype, index_dtype, grad_mode, forbid_dequantize):
    table = weight.to(dtype)[3:]
    indices = torch.tensor([[0, 44], [5, 5], [17, 1]], dtype=index_dtype).t()
    reference = table.dequantize()[indices]
    forbid_dequantize()
    with grad_mode():
        assert_close(F.embedding(indices, table), reference, rtol=0, atol=0)
        assert F.embedding(indices[:0], table).shape == (0, 3, 256)


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sets_the_output_dtype(weight, cast, grad_mode, forbid_dequantize):
    x = torch.randn(3, 256, requires_grad=True)
    reference = x.double() @ weight.dequantize(torch.float64).t()
    forbid_dequantize()
    with grad_mode(), torch.autocast("cpu", dtype=cast):
        for y in (F.linear(x, weight), x @ weight.t(), torch.addmm(torch.zeros(48), x, weight.t())):
            assert y.dtype == cast
            assert error(y, reference) <= 0.012


# Gradients and tracing


def test_gradients_of_input_and_bias(dtype, forbid_dequantize):
    weight = packmul.quantize(torch.randn(1100, 512), "q8_0")  # more than one slab
    x = torch.randn(2, 3, 512, dtype=dtype, requires_grad=True)
    bias = torch.randn(1100, dtype=dtype, requires_grad=True)
    gradient = torch.randn(2, 3, 1100, dtype=dtype)
    reference = gradient.double() @ weight.dequantize(torch.float64)
    forbid_dequantize()
    F.linear(x, weight, bias).backward(gradient)
    assert error(x.grad, reference) <= max(1e-5, torch.finfo(dtype).eps)
    assert_close(bias.grad, gradient.sum((0, 1)))


def test_a_weight_that_requires_grad_gets_one(weight):
    x = torch.randn(3, 256)
    parameter = torch.nn.Parameter(weight)
    F.linear(x, parameter).sum().backward()
    assert_near(parameter.grad, x.sum(0).expand(48, 256))


def test_a_live_graph_keeps_its_weight_and_lets_the_module_be_cast(weight):
    layer = torch.nn.Linear(256, 48, bias=False)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    x, reference = torch.randn(256, requires_grad=True), weight.dequantize().sum(0)
    y = layer(x)
    layer.to(torch.bfloat16).weight.copy_(torch.zeros(48, 256))
    y.sum().backward()
    assert_near(x.grad, reference)


def test_transforms_see_the_product(weight, exact):
    def layer(x):
        return F.linear(x, weight)

    x, other = torch.randn(2, 3, 256)
    reference = x @ weight.dequantize().t()
    assert_near(torch.vmap(layer)(x), reference)
    assert_near(make_fx(layer)(other)(x), reference)
    with torch.autograd.forward_ad.dual_level():
        y = layer(torch.autograd.forward_ad.make_dual(other, x))
        assert_near(torch.autograd.forward_ad.unpack_dual(y).tangent, reference)


def test_fake_and_meta_inputs_give_only_a_shape(weight):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert F.linear(torch.empty(3, 256), weight).shape == (3, 48)
    y = F.linear(torch.empty(3, 256, device="meta"), weight.to("meta"))
    assert (y.shape, y.is_meta) == ((3, 48), True)


class Wrapper(torch.Tensor):
    """Has no memory of its own."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if packmul.PackedTensor in types:
            return NotImplemented
        args = tree_map_only(cls, lambda wrapper: wrapper.inner, args)
        return cls(func(*args, **(kwargs or {})))


def test_another_subclass_as_input_or_bias(weight):
    x, bias = torch.randn(3, 256), torch.randn(48)
    reference = F.linear(x, weight.dequantize(), bias)
    assert_near(F.linear(Wrapper(x), weight, bias).inner, reference)
    assert_near(F.linear(x, weight, Wrapper(bias)).inner, reference)
