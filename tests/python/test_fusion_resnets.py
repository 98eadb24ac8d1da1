"""Fused ResNets, judged by transformers' own modules on the dequantized weights."""

import copy

import pytest
import torch
import transformers
from torch import nn

import packmul
from accuracy import error
from packmul.models.slots import unpack_weights

STAGES = ["encoder.stages.0", "encoder.stages.1"]


def build(kind=transformers.ResNetModel, layer_type="bottleneck", **options):
    sizes = [128, 256] if layer_type == "bottleneck" else [32, 96]
    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=sizes, depths=[2, 2], layer_type=layer_type, **options
    )
    model = kind(config).eval().requires_grad_(False)
    for norm in (it for it in model.modules() if isinstance(it, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 2)
        norm.weight.normal_()
        norm.bias.normal_(0, 0.3)
    packmul.quantize_model(model, "q8_0", pure=True, progress=False)
    return model


def twin(model):
    dense = copy.deepcopy(model)
    unpack_weights(dense)
    return dense


@pytest.fixture
def pixels():
    return torch.randn(2, 3, 45, 38)


@pytest.fixture
def forbid_modules(monkeypatch):
    return lambda: monkeypatch.setattr(torch, "batch_norm", None)


@pytest.mark.parametrize(
    "options",
    [{}, {"layer_type": "basic"}, {"downsample_in_bottleneck": True}],
    ids=str,
)
def test_a_model(options, pixels, forbid_modules):
    model = build(**options)
    expected = twin(model)(pixels, output_hidden_states=True)
    assert packmul.fuse(model).fused == ["", *STAGES]
    forbid_modules()
    fast = model(pixels)
    assert fast.hidden_states is None
    assert fast.last_hidden_state.is_contiguous()
    assert fast.pooler_output.dtype is torch.float32
    assert error(fast.last_hidden_state, expected.last_hidden_state) < 0.03
    with packmul.precision("exact"):
        last, pooled, states = model(pixels, output_hidden_states=True, return_dict=False)
    assert error(last, expected[0]) < 1e-5
    assert error(pooled, expected[1]) < 1e-5
    for state, wanted in zip(states, expected.hidden_states, strict=True):
        assert state.is_contiguous()
        assert error(state, wanted) < 1e-5


def test_a_batch_of_several_pieces(dtype):
    model, pixels = build().to(dtype), torch.randn(37, 3, 64, 64, dtype=dtype)
    assert not packmul.fuse(model).unfused
    y = model(pixels)[0]
    assert y.dtype is dtype
    assert max(map(error, y, twin(model).float()(pixels.float())[0])) < 0.04


def test_a_backbone_with_another_activation(pixels, exact):
    model = build(transformers.ResNetBackbone, hidden_act="silu", out_indices=[1, 2])
    assert packmul.fuse(model).fused == STAGES
    assert max(map(error, model(pixels).feature_maps, twin(model)(pixels).feature_maps)) < 1e-5


def test_changes_take_effect(pixels, exact):
    model = build()
    before = model(pixels)[0]
    layer = model.encoder.stages[1].layers[0].shortcut
    layer.normalization.running_mean += 1
    model.embedder.embedder.normalization.eps = 0.5
    assert error(model(pixels)[0], twin(model)(pixels)[0]) < 1e-5 < error(model(pixels)[0], before)
    seen = []
    layer.register_forward_hook(lambda *call: seen.append(call))
    assert packmul.fuse(model).fused == STAGES[:1]
    model(pixels)
    assert len(seen) == 1


@pytest.mark.parametrize("two", [2, (2,), [2, 2]], ids=str)
def test_a_window_that_was_assigned_in_another_spelling(two, pixels, exact):
    model = build()
    layer = model.encoder.stages[1].layers[1].layer[1].convolution
    layer.dilation = layer.padding = copy.copy(two)
    assert packmul.fuse(model).fused == ["", *STAGES]
    assert error(model(pixels)[0], twin(model)(pixels)[0]) < 1e-5
    if isinstance(two, list):
        layer.dilation[0] = 3
        assert error(model(pixels)[0], twin(model)(pixels)[0]) < 1e-5


def test_training_and_gradients_run_in_the_modules(pixels, exact):
    model = build()
    dense = twin(model)
    pixels.requires_grad_()
    assert (
        error(*(torch.autograd.grad(it(pixels)[1].sum(), pixels)[0] for it in (model, dense)))
        < 1e-3
    )
    with torch.no_grad():
        assert error(model.train()(pixels)[0], dense.train()(pixels)[0]) < 1e-4
    assert "training mode" in packmul.fuse(model).unfused[""]
