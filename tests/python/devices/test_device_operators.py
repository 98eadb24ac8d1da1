"""Operators on the `device`, against float64 PyTorch on the CPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import packmul
from accuracy import error
from device_weights import gaussian, without_waiting
from packmul.devices import cpu
from packmul.devices.device_kernels import DeviceKernels, slab_size

SHAPE = 48, 256


def with_additions(kinds, device, format="q4_k"):
    weight, values = gaussian(format, device, SHAPE)
    if "order" in kinds:
        order = torch.randperm(256)
        weight, values = weight.with_input_order(order), values[:, order.argsort()]
    if "scale" in kinds:
        scale = torch.rand(256) + 0.5
        weight, values = weight.with_input_scale(scale.to(device)), values / scale
    if "adapter" in kinds:
        down, up = torch.randn(4, 256), torch.randn(48, 4)
        weight.add_adapter("style", down, up.to(device), 0.5)
        values = values + 0.5 * up.double() @ down.double()
    if "delta" in kinds:
        delta = torch.randn(SHAPE)
        with pytest.warns(packmul.DeltaWarning):
            weight += delta.to(device)
        values = values + delta
    return weight, values


def assert_near(y, reference, device):
    assert (type(y), y.device) == (torch.Tensor, device)
    assert_close(y.detach().cpu().double(), reference, rtol=1e-4, atol=1e-3)


PRODUCTS = {
    "linear": lambda x, w, b, i: F.linear(x, w, b),
    "vector": lambda x, w, b, i: F.linear(x[0], w, b),
    "strided input and bias": lambda x, w, b, i: F.linear(
        x.view(2, 3, 256).transpose(0, 1), w, x[0, :96:2]
    ),
    "no rows of input": lambda x, w, b, i: F.linear(x[:0], w, b),
    "out": lambda x, w, b, i: F.linear(x, w, b, out=x.new_empty(6, 48)),
    "matrix bias": lambda x, w, b, i: F.linear(x[None], w, x[:, :48]),
    "operator": lambda x, w, b, i: torch.ops.aten.linear.default(x, w, b),
    "mv": lambda x, w, b, i: w @ x[0],
    "on the left": lambda x, w, b, i: torch.addmm(b[:, None], w, x.t()),
    "not transposed": lambda x, w, b, i: torch.addmm(x[0], x[:, :48], w),
    "alpha and beta": lambda x, w, b, i: torch.addmm(b, x, w.t(), alpha=0.5, beta=-2),
    "einsum": lambda x, w, b, i: torch.einsum("bi,oi->bo", x, w),
    "row slice": lambda x, w, b, i: F.linear(x, w[5:38], b[5:38]),
    "column slice": lambda x, w, b, i: F.linear(x[:, 7:201], w[:, 7:201], b),
    "no columns": lambda x, w, b, i: F.linear(x[:, :0], w[:, :0], b),
    "no outputs": lambda x, w, b, i: F.linear(x, w[:0]),
    "rows within rows": lambda x, w, b, i: F.linear(x[:, :64], w.view(192, 64), x[0, :192]),
    "experts": lambda x, w, b, i: x.view(2, 3, 256) @ w.view(2, 24, 256).mT,
    "picked experts": lambda x, w, b, i: torch.bmm(w.view(4, 12, 256)[i], x[:3, :, None]),
    "picked, transposed": lambda x, w, b, i: torch.bmm(x[:3, None, :12], w.view(4, 12, 256)[i]),
    "convolution": lambda x, w, b, i: F.conv2d(x.view(1, 256, 2, 3), w[..., None, None], b, 2, 1),
    "embedding": lambda x, w, b, i: F.embedding(i.int().expand(2, 3), w[3:]),
    "no embedding": lambda x, w, b, i: F.embedding(i[:0], w),
    "index": lambda x, w, b, i: w[i - 2] + 1,
    "index_select": lambda x, w, b, i: w.index_select(0, i) + 1,
}


def operands():
    return torch.randn(6, 256), torch.randn(48), torch.tensor([3, 0, 3])


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_and_lookups_are_fused_and_never_wait(device, product, exact, forbid_dequantize):
    weight, values = gaussian("q4_k", device, SHAPE)
    x, bias, indices = operands()
    reference = PRODUCTS[product](x.double(), values, bias.double(), indices)
    x, bias, indices = x.to(device), bias.to(device), indices.to(device)
    forbid_dequantize()
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), without_waiting(device):
            y = PRODUCTS[product](x, weight, bias, indices)
        assert_near(y, reference, device)


def test_no_format_waits_even_at_its_first_use(format, device):
    weight, values = gaussian(format, device, SHAPE)
    x, indices = torch.randn(70, 256).to(device).requires_grad_(), torch.tensor([47, 0]).to(device)
    with without_waiting(device):
        (F.linear(x, weight).sum() + F.linear(x[0], weight).sum()).backward()
        rows = F.embedding(indices, weight)
    assert error(x.grad[0], 2 * values.sum(0)) <= 0.012
    assert torch.equal(rows.cpu(), values[[47, 0]].float())


@pytest.mark.parametrize(
    "kinds",
    ["scale", "order", "adapter", "delta", "scale adapter", "order scale adapter delta"],
)
def test_additions_in_products_lookups_and_gradients(device, kinds, exact, forbid_dequantize):
    weight, values = with_additions(kinds, device)
    forbid_dequantize()
    assert_near(weight.dequantize(), values, device)
    for product in ("linear", "not transposed", "column slice", "embedding", "no rows of input"):
        x, bias, indices = operands()
        results = []
        for w, place, dtype in ((values, "cpu", torch.float64), (weight, device, torch.float32)):
            leaves = [it.to(place, dtype, copy=True).requires_grad_() for it in (x, bias)]
            on_device = indices.to(place)
            with without_waiting(device):
                y = PRODUCTS[product](leaves[0], w, leaves[1], on_device)
                (y.sin().sum() + leaves[0].sum() + leaves[1].sum()).backward()
            results.append([y, *(leaf.grad for leaf in leaves)])
        for reference, result in zip(*results, strict=True):
            assert_close(result.detach().cpu().double(), reference.detach(), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("rows", [1, 70])
def test_additions_in_fast(device, dtype, rows):
    weight, values = with_additions("scale adapter", device)
    x = torch.randn(rows, 256).to(dtype)
    assert error(F.linear(x.to(device), weight), x.double() @ values.t()) <= 0.012


def test_a_convolution_with_a_window(device, exact, forbid_dequantize):
    weight, values = gaussian("q8_0", device, SHAPE)
    x = torch.randn(2, 64, 5, 4, dtype=torch.float64, requires_grad=True)
    expected = F.conv2d(x, values.view(-1, 64, 2, 2), padding=1)
    expected.sum().backward()
    ours = x.detach().float().to(device).requires_grad_()
    forbid_dequantize()
    y = F.conv2d(ours, weight.view(-1, 64, 2, 2), padding=1)
    y.sum().backward()
    assert_near(y, expected, device)
    assert_near(ours.grad, x.grad, device)


def test_a_convolutions_gradient(device, exact, forbid_dequantize):
    weight, values = gaussian("q8_0", device, SHAPE)
    x = torch.randn(2, 256, 3, 3, dtype=torch.float64, requires_grad=True)
    F.conv2d(x, values[..., None, None], stride=2).sum().backward()
    ours = x.detach().float().to(device).requires_grad_()
    forbid_dequantize()
    F.conv2d(ours, weight[..., None, None], stride=2).sum().backward()
    assert_near(ours.grad, x.grad, device)


def test_grouped_and_many_picked_experts(device, exact, forbid_dequantize, monkeypatch):
    weight, values = gaussian("q4_k", device, (4, 16, 256))
    x, picks = torch.randn(7, 256), torch.tensor([0, 0, 2, 2, 2, 3, 3])
    reference = torch.bmm(values[picks], x.double()[..., None])[..., 0]
    limit_slabs(monkeypatch, weight, 1 << 14)
    forbid_dequantize()
    x, offsets = x.to(device), torch.tensor([2, 2, 5, 7], dtype=torch.int32).to(device)
    assert_near(torch._grouped_mm(x, weight.mT, offsets), reference, device)
    assert_near(torch.bmm(weight[picks.to(device)], x[..., None])[..., 0], reference, device)


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_of_the_device_sets_the_output_dtype(device, cast, grad_mode, forbid_dequantize):
    weight, values = gaussian("q4_k", device, SHAPE)
    x = torch.randn(3, 256).to(device).requires_grad_()
    forbid_dequantize()
    with grad_mode(), torch.autocast(device.type, dtype=cast):
        results = F.linear(x, weight), x.mm(weight.t()), torch.einsum("bi,oi->bo", x, weight)
    for y in results:
        assert y.dtype == cast
        assert error(y, x.detach().cpu().double() @ values.t()) <= 0.012
    with torch.autocast("cpu", dtype=cast):
        assert F.linear(x, weight).dtype == (cast if x.is_cpu else torch.float32)


def test_operators_without_a_kernel_fall_back_on_the_device(device):
    weight, values = gaussian("q4_k", device, SHAPE)
    with packmul.fallbacks("allow"), without_waiting(device):
        y = weight.t().abs().sum(1)
    assert_near(y, values.t().abs().sum(1), device)


@pytest.mark.parametrize("format", ["int8", "sparse_int8"])
def test_uint8_products_are_those_of_the_cpu(device, format):
    weight, _ = gaussian(format, device, (35, 1100))
    weight = weight.scaled(0.5)[3:]
    x, bias = torch.randint(0, 256, (2, 3, 1100), dtype=torch.uint8), torch.randn(32)
    on_cpu = weight._storage.readable("test").slice(3, 32, 0, 1100)
    operands = x.to(device), weight, bias.to(device)
    for scale, relu in itertools.product([None, 0.3], [False, True]):
        reference = cpu.uint8_linear(x, on_cpu, bias, 0.02, 120, scale, 90, relu)
        with without_waiting(device):
            y = packmul.uint8_linear(
                *operands,
                input_scale=0.02,
                input_zero_point=120,
                output_scale=scale,
                output_zero_point=90,
                relu=relu,
            )
        assert_close(y.cpu(), reference)


def test_mixed_devices_raise_a_runtime_error(device):
    other = "meta" if device.type == "cpu" else "cpu"
    weight, _ = gaussian("int8", device, SHAPE)
    x, bias, indices = (it.to(other) for it in operands())
    calls = [
        lambda: F.linear(x, weight),
        lambda: F.linear(torch.ones(256, device=device), weight, bias),
        lambda: weight @ x.t(),
        lambda: F.embedding(indices, weight),
        lambda: F.conv1d(x[..., None], weight[..., None]),
        lambda: packmul.uint8_linear(x.byte(), weight, input_scale=1),
    ]
    if other == "cpu":
        calls += [
            lambda: F.linear(x.to(device), weight.cpu()),
            lambda: torch.cat([weight, weight.cpu()]),
            lambda: weight.add_(torch.ones(SHAPE)),
        ]
    for call in calls:
        with pytest.raises(RuntimeError, match=f"on {other}"):
            call()


# Slabs


def limit_slabs(monkeypatch, weight, size):
    """Returns the shapes that are decoded from now on."""
    shapes = []
    if isinstance(kernels := weight._storage.kernels, DeviceKernels):
        monkeypatch.setattr(kernels, "engine", Limited(kernels.engine, size, shapes))
    return shapes


class Limited:
    def __init__(self, engine, size, shapes):
        self.decode_rows, self._decode = engine.decode_rows, engine.decode
        self._size, self._shapes = size, shapes

    def slab_bytes(self, weight):
        return self._size

    def fused_linear(self, *operands):
        return None

    def decode(self, weight, out, divisor):
        self._shapes.append(tuple(out.shape))
        self._decode(weight, out, divisor)


def test_slabs_split_the_outputs_evenly(device, dtype):
    from packmul.devices.plain import engine

    weight, values = gaussian("q8_0", device, (600, 544))
    view = packmul.devices.weight.DeviceWeight.whole(weight._tiles, *weight._storage.header)
    shapes, size = [], dtype.itemsize
    kernels = DeviceKernels(Limited(engine, 520 * 600 * size // 2, shapes), device)
    for transposed, matrix in ((False, values), (True, values.t())):
        x, bias = torch.randn(10, matrix.shape[1]).to(dtype), 20 * torch.randn(len(matrix))
        y = kernels.linear(x.to(device), view, bias.to(device), transposed)
        assert error(y, F.linear(x.double(), matrix, bias.double())) <= 0.005
    assert shapes == [(256, 544), (256, 544), (88, 544), (600, 256), (600, 256), (600, 32)]


def test_slabs_are_few_even_and_within_their_bound():
    assert [slab_size(4096, most) for most in (5000, 3000, 2047, 100, 0)] == [
        4096,
        2048,
        1536,
        96,
        1,
    ]
    for count, most in torch.randint(1, 5000, (500, 2)).tolist():
        size = slab_size(count, most)
        assert 1 <= size <= most
        assert most < 256 or size == count or size % 256 == 0
        assert most < 256 or -(-count // size) <= -(-count // (most // 256 * 256))


# Tracing


class Layers(torch.nn.Module):
    def __init__(self, table, weight):
        super().__init__()
        self.table, self.weight = (torch.nn.Parameter(it, False) for it in (table, weight))

    def forward(self, indices, x):
        return F.linear(F.embedding(indices, self.table) + x, self.weight).relu()


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_programs_run_on_the_device(device, tracer, exact):
    weights, values = zip(
        gaussian("q6_k", device, SHAPE), with_additions("adapter", device), strict=True
    )
    indices, x = torch.tensor([5, 0, 47]), torch.randn(3, 256).double().requires_grad_()
    (reference := Layers(*values)(indices, x)).sum().backward()
    model, inputs = Layers(*weights), (indices.to(device), x.detach().float().to(device))
    if tracer == "export":
        traced = torch.export.export(model, inputs).run_decompositions().module()
    else:
        traced = torch.compile(
            model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
        )
    (y := traced(inputs[0], inputs[1].requires_grad_())).sum().backward()
    assert_near(y, reference.detach(), device)
    assert_near(inputs[1].grad, x.grad, device)


def test_backend_names_the_path_and_why_no_faster_one_runs(device):
    name = packmul.backend(device)
    kernels = gaussian("q4_k", device, SHAPE)[0]._storage.kernels
    is_plain = type(getattr(kernels, "engine", None)).__name__ == "PlainEngine"
    assert (name == "torch") == is_plain
    assert bool(name.reason) == (name not in ("cuda", packmul._native.backend_statuses()[0][0]))
    assert packmul.backends()[-1] == "torch"
    with pytest.raises(packmul.Error, match="'abacus' is no device"):
        packmul.backend("abacus")
