"""Stacked experts and 1 x 1 convolutions in whole models, judged by their dense twins."""

import pytest
import torch
import transformers
from torch import nn

import packmul
from accuracy import error
from gguf_models import build as build_stored
from gguf_models import outputs, write, write_case
from tiny_models import build, dense_twin, formats, inputs, output, packed

IMPLEMENTATIONS = ["grouped_mm", "batched_mm", "eager"]
MIXTURES = [(name, way) for name in ("mixtral", "qwen3moe", "gpt-oss") for way in IMPLEMENTATIONS]
MIXTURES += [("llama4", None), ("jetmoe", None)]


@pytest.fixture(autouse=True)
def _fused():
    with packmul.fallbacks("error"):
        yield


def mixture(family, implementation):
    model = packed(family)
    if implementation is not None:
        model.set_experts_implementation(implementation)
    return model


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("family", "implementation"), MIXTURES)
def test_experts_run_fused(family, implementation, grad_mode):
    model = mixture(family, implementation)
    dense, given = dense_twin(model), inputs(family)
    assert {type(p) for p in model.parameters() if p.ndim == 3} == {packmul.PackedTensor}
    with grad_mode():
        expected = dense(**given).logits
        # Rounding may send a token to another expert, so the typical token is judged.
        errors = (model(**given).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.median() < 0.03
        with packmul.precision("exact"):
            assert error(model(**given).logits, expected) < 1e-5
            given |= {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
            assert torch.equal(model.generate(**given), dense.generate(**given))


@pytest.mark.parametrize(("family", "implementation"), MIXTURES)
def test_gradients_flow_through_experts(family, implementation, exact):
    model = mixture(family, implementation)
    embedded, direction = torch.randn(2, 7, 64, requires_grad=True), torch.randn(2, 7, 100)
    actual, expected = (
        torch.autograd.grad(each(inputs_embeds=embedded).logits, embedded, direction)[0]
        for each in (model, dense_twin(model))
    )
    assert error(actual, expected) < 1e-5


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_experts_compute_in_bfloat16(family, implementation, exact):
    model = mixture(family, implementation).bfloat16()
    actual, expected = output(model, family), output(dense_twin(model), family)
    assert actual.dtype == torch.bfloat16
    assert error(actual, expected) < 0.02


@pytest.mark.parametrize(("family", "is_transposed"), [("mixtral", False), ("gpt-oss", True)])
def test_blocks_run_along_each_experts_inputs(family, is_transposed):
    model = build(family)
    experts = model.model.layers[0].mlp.experts
    matrices = [each.t() if is_transposed else each for each in experts.down_proj.detach()]
    report = packmul.quantize_model(
        model, "q8_0", layer_formats={"experts": "q4_k"}, progress=False
    )
    assert "rows of 96" in report["model.layers.0.mlp.experts.down_proj"].reason
    for matrix, stored in zip(matrices, experts.down_proj.dequantize(), strict=True):
        expected = packmul.quantize(matrix, "q5_0").dequantize()
        assert torch.equal(stored.t() if is_transposed else stored, expected)


def test_routers_and_the_experts_biases_stay_in_float():
    report = packmul.quantize_model(build("gpt-oss"), "q8_0", progress=False)
    left = {weight.name.partition("mlp.")[2] for weight in report.left_in_float}
    assert left == {"router.weight", "experts.gate_up_proj_bias", "experts.down_proj_bias"}


@pytest.mark.parametrize("implementation", [None, *IMPLEMENTATIONS])
def test_a_gguf_runs_any_implementation_and_by_default_transformers(
    implementation, tmp_path, exact
):
    original = build_stored("mixtral")
    options = {"experts_implementation": implementation} if implementation else {}
    path = write_case(tmp_path / "m.gguf", "mixtral", original)
    model = packmul.from_pretrained(path, progress=False, **options)
    default = original.config._experts_implementation
    assert model.config._experts_implementation == (implementation or default)
    assert error(outputs(model), outputs(original)) < 2e-5


def test_a_ggufs_experts_take_a_smaller_format(tmp_path):
    original = build_stored("mixtral")
    model = packmul.from_pretrained(write_case(tmp_path / "m.gguf", "mixtral", original), "q4_0")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = packmul.quantize(original.get_parameter(name).detach(), "q4_0")
    assert torch.equal(model.get_parameter(name).to_blocks(), expected.to_blocks())


class TestConvolutions:
    @pytest.mark.parametrize(
        "options", [{}, {"stride": 2, "bias": False}, {"padding": 1}, {"padding": "same"}], ids=str
    )
    @pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
    def test_run_fused(self, kind, options, grad_mode, exact):
        layer = kind(64, 24, 1, **options)
        matrix = layer.weight.detach().flatten(1)
        packmul.quantize_model(layer, "q4_0", pure=True, progress=False)
        values = packmul.quantize(matrix, "q4_0").dequantize()
        assert torch.equal(layer.weight.dequantize().flatten(1), values)
        x, dense = torch.randn(2, 64, *[5] * len(layer.kernel_size)), dense_twin(layer)
        with grad_mode():
            assert error(layer(x), dense(x)) < 1e-5

    @pytest.mark.parametrize("is_converted_first", [False, True])
    def test_in_a_resnet_with_channels_last(self, is_converted_first, exact):
        config = transformers.ResNetConfig(
            embedding_size=32, hidden_sizes=[128, 128], depths=[1, 1]
        )
        model = transformers.ResNetModel(config).eval()
        if is_converted_first:
            model.to(memory_format=torch.channels_last)
        packmul.quantize_model(model, "q8_0", pure=True, progress=False)
        dense, pixels = dense_twin(model), torch.randn(1, 3, 32, 32)
        model.to(memory_format=torch.channels_last)
        inner = {name for name, p in model.named_parameters() if p.ndim == 4 and p.shape[1] > 3}
        assert formats(model).keys() == inner != set()
        with torch.no_grad():
            assert error(model(pixels)[0], dense(pixels)[0]) < 1e-5

    def test_one_that_standardizes_its_weight_stays_in_float(self):
        layer = transformers.models.bit.modeling_bit.WeightStandardizedConv2d(32, 8, 1, padding=0)
        report = packmul.quantize_model(layer, "q8_0", progress=False)
        assert "has its own forward" in report["weight"].reason

    def test_stay_packed_from_a_gguf(self, tmp_path, exact):
        weight, x = torch.randn(8, 64), torch.randn(1, 64, 3, 3)
        keys = {"comfy.gguf.orig_shape.weight": [8, 64, 1, 1]}
        path = write(tmp_path / "m.gguf", "sdxl", {"weight": weight.view(2, 256)}, keys)
        layer = nn.Conv2d(64, 8, 1, bias=False, device="meta")
        packmul.load_into(layer, path, progress=False)
        assert formats(layer) == {"weight": "q8_0"}
        assert error(layer(x), dense_twin(layer)(x)) < 1e-5
        assert error(layer.weight.dequantize().flatten(1), weight) < 0.01
