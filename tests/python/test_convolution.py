"""Convolutions on packed weights, judged by PyTorch's in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import packmul
from accuracy import error
from gguf_models import write

CONVOLVE = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# The weight's shape, the input's, and the options.
CASES = {
    "3 x 3": ((80, 32, 3, 3), (2, 32, 9, 7), {"padding": 1}),
    "strided": ((48, 64, 3, 3), (1, 64, 12, 11), {"stride": 2, "padding": (2, 0)}),
    "dilated": ((48, 32, 2, 3), (1, 32, 12, 11), {"dilation": (3, 2), "padding": "same"}),
    "5 x 5, odd channels": ((70, 19, 5, 5), (1, 19, 8, 9), {"padding": 2}),
    "a stem": ((32, 3, 7, 7), (1, 3, 20, 20), {"stride": 2, "padding": 3}),
    "groups": ((260, 32, 3, 3), (1, 64, 6, 7), {"groups": 2}),
    "decoded, narrow": ((32, 32, 3, 3), (1, 32, 20, 20), {}),
    "decoded, depthwise": ((32, 1, 3, 3), (1, 32, 6, 7), {"groups": 32, "padding": 1}),
    "1 x 1, padded": ((48, 64, 1, 1), (3, 64, 5, 5), {"stride": 2, "padding": 3}),
    "1-D": ((48, 96, 3), (2, 96, 50), {"stride": 2}),
    "1-D, pairs": ((48, 48, 2), (2, 48, 50), {"stride": 2}),
    "3-D": ((48, 32, 3, 2, 3), (2, 32, 4, 5, 6), {"stride": (1, 2, 1), "padding": 1}),
    "one pixel": ((48, 32, 3, 3), (1, 32, 3, 3), {}),
}

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _no_fallbacks(forbid_dequantize):
    forbid_dequantize()


def packed(shape, format="q8_0"):
    rows = torch.randn(shape).flatten(1)
    return packmul.quantize(rows, format if rows.shape[1] % 32 == 0 else "int8").view(shape)


def reference(x, weight, bias=None, **options):
    bias = None if bias is None else bias.double()
    return CONVOLVE[x.ndim](x.double(), weight.dequantize(torch.float64), bias, **options)


def worst_pixel(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_values_layout_and_gradients(case, channels_last, dtype, monkeypatch):
    shape, sizes, options = CASES[case]
    weight, x = packed(shape), torch.randn(sizes, dtype=dtype)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    bias = torch.randn(shape[0], dtype=dtype, requires_grad=True)
    expected = reference(x.requires_grad_(), weight, bias, **options)
    gradient = torch.randn(expected.shape, dtype=dtype)
    wanted = torch.autograd.grad(expected, (x, bias), gradient.double())
    if not case.startswith("decoded"):
        monkeypatch.setattr(packmul.devices.cpu, "dequantize", None)
    for precision, bound in ("fast", 0.02), ("exact", 1e-5 if dtype is torch.float32 else 0.006):
        with packmul.precision(precision):
            y = CONVOLVE[x.ndim](x, weight, bias, **options)
            found = torch.autograd.grad(y, (x, bias), gradient)
        assert y.dtype is dtype
        layout = LAST.get(x.ndim) if channels_last else None
        assert y.is_contiguous(memory_format=layout or torch.contiguous_format)
        assert max(error(y, expected), *map(error, found, wanted)) < bound


def test_each_format(format):
    weight, x = packed((32, 64, 2, 2), format), torch.randn(1, 64, 9, 9)
    assert error(F.conv2d(x, weight), reference(x, weight)) < 0.02


@pytest.mark.parametrize(("outputs", "groups"), [(256, 1), (576, 2), (96, 1)])
def test_blocks_that_span_filters(outputs, groups, exact):
    blocks = packmul.quantize(torch.randn(outputs * 64 * 9 // 256, 256), "q4_k").to_blocks()
    weight = packmul.from_blocks(blocks, "q4_k", (outputs, 64, 3, 3))
    x, bias = torch.randn(2, 64 * groups, 7, 7, requires_grad=True), torch.randn(outputs)
    y, expected = (
        F.conv2d(x, weight, bias, groups=groups),
        reference(x, weight, bias, groups=groups),
    )
    assert error(y, expected) < 1e-5
    assert error(*(torch.autograd.grad(it.square().sum(), x)[0] for it in (y, expected))) < 1e-5
    with packmul.precision("fast"):
        assert error(F.conv2d(x, weight, bias, groups=groups), expected) < 0.02


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((80, 32, 3, 3), (1, 32, 230, 300)),
        ((80, 32, 3, 3), (3, 32, 120, 110)),
        ((80, 32, 5), (1, 32, 70001)),
        ((80, 32, 3, 3, 3), (1, 32, 45, 30, 30)),
    ],
)
def test_a_large_input_goes_in_bands(shape, sizes, exact):
    weight, x, convolve = packed(shape), torch.randn(sizes), CONVOLVE[len(shape)]
    options = {"stride": 2, "padding": 3, "dilation": 2}
    assert error(convolve(x, weight, **options), convolve(x, weight.dequantize(), **options)) < 1e-5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_edge_filters_on_a_flat_region_keep_the_contract(layout):
    filters = torch.randn(80, 32, 3, 3)
    filters -= filters.mean((2, 3), keepdim=True)
    weight = packmul.quantize(filters.flatten(1), "q8_0").view(filters.shape)
    x = torch.randn(1, 32, 20, 20)
    x[..., 5:14] += 100 * torch.randn(32, 1, 1)
    y, expected = F.conv2d(x.contiguous(memory_format=layout), weight), reference(x, weight)
    assert worst_pixel(y, expected) < 0.04


def test_views_of_the_input_and_the_weight(exact):
    weight, x = packed((96, 64, 3, 3))[7:90, 10:42], torch.randn(2, 64, 20, 20)
    for view in x[:, ::2, 3:, ::3], x[:, :32].mT, x[:1, :32, :1].expand(2, -1, 5, -1), x[:0, :32]:
        torch.testing.assert_close(
            F.conv2d(view, weight).double(), reference(view, weight), rtol=1e-4, atol=1e-3
        )


def test_adapters_and_a_delta(exact):
    weight, x = packed((80, 32, 3, 3)), torch.randn(1, 32, 20, 20)
    before = F.conv2d(x, weight)
    weight.flatten(1).add_adapter("a", torch.randn(4, 288), torch.randn(80, 4))
    assert error(F.conv2d(x, weight), reference(x, weight)) < 1e-5
    with pytest.warns(packmul.DeltaWarning):
        weight += torch.randn(weight.shape)
    assert weight.delta is not None
    assert (
        error(F.conv2d(x, weight), reference(x, weight))
        < 1e-5
        < error(before, reference(x, weight))
    )


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((1, 31, 5, 5), {}, "to have 32 channels"),
        ((1, 32, 2, 5), {}, "Kernel size can't be greater"),
        ((1, 32, 5, 5), {"stride": 0}, "stride"),
    ],
)
def test_a_wrong_call_gets_pytorchs_words(sizes, options, message):
    with packmul.fallbacks("allow"), pytest.raises(RuntimeError, match=message):
        F.conv2d(torch.randn(sizes), packed((48, 32, 3, 3)), **options)


class TestTracing:
    @pytest.fixture
    def layers(self):
        layer = nn.Conv2d(32, 48, 3, stride=2, padding=1)
        packmul.quantize_model(layer, "q8_0", pure=True, progress=False)
        dense = nn.Conv2d(32, 48, 3, stride=2, padding=1)
        dense.load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias})
        return layer, dense

    def test_compile_with_any_size(self, layers, exact):
        compiled = torch.compile(layers[0], backend="aot_eager", fullgraph=True, dynamic=True)
        for size in 9, 12:
            x = torch.randn(2, 32, size, 7, requires_grad=True)
            outputs = compiled(x), layers[1](x)
            assert error(*outputs) < 1e-5
            assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs)) < 1e-5

    def test_the_operators(self, layers, exact):
        weight, x = layers[0].weight, torch.randn(2, 32, 9, 7, requires_grad=True)
        view = packmul._storage.operators.as_arguments(weight._storage, weight._geometry)
        window, bias = ([2, 2], [1, 1], [1, 1], 1, True), layers[0].bias
        torch.library.opcheck(torch.ops.packmul.convolution, (*view, x, bias, *window))
        outputs = torch.ops.packmul.convolution(*view, x, bias, *window), layers[1](x)
        assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs)) < 1e-5


class TestModels:
    @staticmethod
    def model():
        return nn.Sequential(
            nn.Conv2d(3, 32, 3),
            nn.Conv2d(32, 32, 3, groups=32),
            nn.Conv2d(32, 64, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(64, 256, 3, padding="same"),
        )

    @staticmethod
    def formats(model):
        return [getattr(layer.weight, "format", None) for layer in model]

    def test_the_recipe(self, grad_mode):
        model, x = self.model(), torch.randn(1, 3, 14, 14)
        expected = model(x)
        report = packmul.quantize_model(model, "q4_k", progress=False)
        assert self.formats(model) == [None, None, "bf16", "q8_0"]
        assert "under 128 channels in a group" in report["1.weight"].reason
        model.to(memory_format=torch.channels_last)
        assert self.formats(model) == [None, None, "bf16", "q8_0"]
        with grad_mode():
            assert error(model(x), expected) < 0.02

    @pytest.mark.parametrize(
        ("format", "suffix"), [("q8_0", "gguf"), ("q4_0", "safetensors"), ("int8", "safetensors")]
    )
    def test_saved_and_loaded(self, format, suffix, tmp_path):
        model, other, x = self.model(), self.model(), torch.randn(1, 3, 14, 14)
        packmul.quantize_model(model, format, pure=True, progress=False)
        packmul.save(model.state_dict(), path := tmp_path / f"model.{suffix}")
        packmul.load_into(other, path, progress=False)
        assert self.formats(other) == [None, None, format, format]
        assert torch.equal(other(x), model(x))

    def test_a_gguf_in_rows_of_256_takes_its_own_size(self, tmp_path):
        dense, x = nn.Conv2d(80, 64, 3, bias=False), torch.randn(1, 80, 8, 8)
        keys = {"comfy.gguf.orig_shape.weight": [64, 80, 3, 3]}
        rows = dense.weight.detach().view(-1, 256)
        layer = nn.Conv2d(80, 64, 3, bias=False, device="meta")
        packmul.load_into(layer, write(tmp_path / "m.gguf", "sdxl", {"weight": rows}, keys))
        assert layer.weight._storage.tiles.nbytes == rows.numel() // 32 * 34
        assert error(layer(x), dense(x)) < 0.02

    def test_a_baked_lora_keeps_the_format(self):
        model, x = self.model(), torch.randn(1, 3, 14, 14)
        packmul.quantize_model(model, "q8_0", progress=False)
        factors = {"A": torch.randn(4, 64, 3, 3), "B": torch.randn(256, 4, 1, 1) / 100}
        packmul.add_lora(model, {f"3.lora_{k}.weight": v for k, v in factors.items()})
        expected = model(x)
        packmul.bake_lora(model)
        assert self.formats(model)[3] == "q8_0"
        assert error(model(x), expected) < 0.03

    def test_a_budget_of_bits_covers_convolutions(self):
        model, x = self.model(), torch.randn(2, 3, 14, 14)
        expected = model(x)
        packmul.quantize_model(model, bits=5.5, calibration=[x], progress=False)
        weights = [layer.weight for layer in model[2:]]
        assert 5 < 8 * sum(it.nbytes for it in weights) / sum(it.numel() for it in weights) <= 5.5
        assert error(model(x), expected) < 0.07

    @pytest.mark.parametrize(
        "options", [{"method": "awq"}, {"method": "gptq"}, {"bits": 12}], ids=str
    )
    def test_calibration(self, options):
        model, x = self.model().append(nn.Conv2d(256, 256, 1)), torch.randn(2, 3, 14, 14)
        expected = copy.deepcopy(model)(x)
        format = [] if "bits" in options else ["q8_0"]
        packmul.quantize_model(model, *format, calibration=[x], progress=False, **options)
        assert self.formats(model)[3] == "q8_0"
        assert error(model(x), expected) < 0.03
