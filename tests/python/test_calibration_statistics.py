"""What calibration sees of a model, against hooks and plain products."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import tiny_models
from packmul.calibration import measure_importance, passes
from packmul.calibration.batches import checked_batches
from packmul.calibration.driver import float_weights
from packmul.models.slots import is_table


def importance(model, batches):
    return measure_importance(model, batches, progress=False)


def mean_squares(x):
    return x.flatten(0, -2).square().mean(0)


def hessians(model, batches):
    matrices = {name: slots[0].rows for name, slots in float_weights(model).items()}
    survey = passes.Survey(model, matrices, checked_batches(batches), progress=False)
    return {group: statistics.hessian for group, statistics in survey.groups(matrices)}


@pytest.mark.parametrize("family", [*tiny_models.TRANSFORMERS, "flux"])
def test_every_product_is_seen_with_the_inputs_that_a_hook_gets(family):
    model, seen = tiny_models.build(family), {}
    weights = float_weights(model)
    for name, slots in weights.items():
        if slots[0].matrix.dim() == 2 and not is_table(slots):
            hook = lambda _, args, name=name: seen.update({name: args[0]})  # noqa: E731
            slots[0].module.register_forward_pre_hook(hook)
    found = importance(model, [tiny_models.inputs(family)])
    assert found.keys() >= {name for name, slots in weights.items() if not is_table(slots)}
    for name, x in seen.items():
        torch.testing.assert_close(found[name], mean_squares(x))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_each_expert_has_the_tokens_routed_to_it(family, implementation):
    model, calls = tiny_models.build(family), []
    model.set_experts_implementation(implementation)
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    found = importance(model, [tiny_models.inputs(family, length=20)])
    x, routes, *_ = calls[0]
    expected = torch.stack([mean_squares(x[(routes == e).any(1)]) for e in range(4)])
    torch.testing.assert_close(found["model.layers.0.mlp.experts.gate_up_proj"], expected)
    assert found["model.layers.0.mlp.experts.down_proj"].shape == (4, 96)


def test_multihead_attention(grad_mode):
    with grad_mode():
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        x = torch.randn(3, 5, 32)
        found = importance(layer, [x])
    torch.testing.assert_close(found["self_attn.in_proj_weight"], mean_squares(x))
    assert len(found) == 4
    assert layer.training
    assert torch.backends.mha.get_fastpath_enabled()


def test_separate_projections_and_pointwise_convolutions():
    inputs = torch.randn(5, 2, 32), torch.randn(7, 2, 64), torch.randn(7, 2, 96)
    found = importance(nn.MultiheadAttention(32, 2, kdim=64, vdim=96), [inputs])
    for letter, x in zip("qkv", inputs, strict=True):
        torch.testing.assert_close(found[f"{letter}_proj_weight"], mean_squares(x))
    image = torch.randn(2, 32, 4, 4)
    found = importance(nn.Conv2d(32, 8, 1), image)
    torch.testing.assert_close(found["weight"], mean_squares(image.movedim(1, -1)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution_sees_its_patches(layout):
    image, options = torch.randn(2, 16, 9, 8), {"stride": (2, 1), "padding": 1, "dilation": 2}
    found = importance(nn.Conv2d(16, 16, (3, 2), **options).to(memory_format=layout), image)
    patches = nn.functional.unfold(image, (3, 2), **options).mT
    torch.testing.assert_close(found["weight"], mean_squares(patches))


def test_a_large_image_is_unfolded_in_parts():
    layer, image, seen = nn.Conv2d(16, 16, 5), torch.randn(1, 16, 132, 132), []
    matrices = {"weight": layer.weight.detach().flatten(1)}
    with torch.no_grad(), passes.Watcher(matrices, lambda *call: seen.append(call[-1])):
        layer(image)
    assert len(seen) > 1
    assert torch.equal(torch.cat(seen), nn.functional.unfold(image, 5)[0].T)


def test_a_transposed_convolution_with_the_same_weight_does_not_count():
    layer, image = nn.Conv2d(16, 24, 3), torch.randn(1, 16, 6, 6)
    expected = importance(layer, image)
    layer.register_forward_hook(lambda it, _, y: nn.functional.conv_transpose2d(y, it.weight))
    torch.testing.assert_close(importance(layer, image), expected)


def test_padding_does_not_count():
    model, tokens = tiny_models.build("llama"), torch.randint(100, (1, 9))
    mask = (torch.arange(9) < 5).long()[None]
    padded = importance(model, [{"input_ids": tokens, "attention_mask": mask}])
    torch.testing.assert_close(padded, importance(model, [tokens[:, :5]]))


def test_a_hessian_is_the_mean_outer_product_with_a_little_shrinkage():
    x = torch.randn(8000, 600) + torch.randn(8000, 1)
    (found,) = hessians(nn.Linear(600, 4), x.split(3000)).values()
    torch.testing.assert_close(found, x.T @ x / len(x), rtol=0.006, atol=0)


def test_layers_with_one_input_share_its_statistics():
    groups = hessians(tiny_models.build("llama"), [tiny_models.inputs("llama")])
    kinds = [tuple(name.split(".")[-2] for name in group) for group in groups]
    block = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]
    assert kinds == [*block, *block, ("embed_tokens",)]


class SkipConnections(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize("family", ["llama", "t5", "flux", "mixtral", "in place", "skips"])
def test_a_few_layers_at_a_time_give_the_same_hessians(monkeypatch, family):
    batches = [torch.randn(50, 32), torch.randn(9, 32)]
    if family == "in place":
        activation = nn.SiLU(inplace=True)
        model = nn.Sequential(*(it for _ in range(4) for it in (activation, nn.Linear(32, 32))))
    elif family == "skips":
        model = SkipConnections()
    else:
        model = tiny_models.build(family)
        batches = [tiny_models.inputs(family, length=length) for length in (20, 9)]
    at_once = hessians(model, batches)
    monkeypatch.setattr(passes, "HESSIAN_BYTES", 1)
    for group, hessian in hessians(model, batches).items():
        # Experts now share one.
        assert at_once[group].dim() == 3 or torch.equal(hessian, at_once[group])
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_work_for_a_block_does_not_grow_with_the_depth(monkeypatch):
    model, runs = tiny_models.build("llama"), Counter()
    model.config.num_hidden_layers = 10
    model = type(model)(copy.deepcopy(model.config))
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(lambda *_, index=index: runs.update([index]))
    monkeypatch.setattr(passes, "HESSIAN_BYTES", 4 * (3 * 64**2 + 96**2))
    hessians(model, [tiny_models.inputs("llama")])
    assert max(runs.values()) <= 3
