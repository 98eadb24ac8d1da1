"""bake_lora. Its figures are judged by what the gguf package's quantizers do to the same values."""

import warnings

import gguf
import pytest
import torch
from torch import nn

import packmul
import tiny_models
from accuracy import error
from lora_models import all_blocks, factors, held, output, pair, with_peft
from packmul import LoraWarning, add_lora, bake_lora, list_loras

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("error:Baking loses")]


def with_small_lora(format="q4_0", steps=1 / 12):
    """A layer with an adapter of this many 4-bit steps, its base values, and the delta."""
    model = nn.Sequential(nn.Linear(256, 96, bias=False))
    packmul.quantize_model(model, format, pure=True, progress=False)
    base, lora = model[0].weight.dequantize(), factors("0", 96, 256)
    down, up = lora.values()
    up *= steps * base.abs().view(-1, 32).amax(1).mean() / 8 / (up @ down).std()
    add_lora(model, lora)
    return model, base, up @ down


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q8_0", "f16"])
@pytest.mark.parametrize("steps", [1 / 12, 3])
def test_the_report_is_what_happened(format, steps):
    model, base, delta = with_small_lora(steps=steps)
    before = held(model)
    forecast = bake_lora(model, format, dry_run=True)
    assert held(model) == before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = bake_lora(model, format)
    assert report == forecast
    assert len(caught) == len(report.lossy) == (steps < 1 and format in ("q4_0", "q5_0"))
    assert (list_loras(model), model[0].weight.format) == ({}, format)
    assert report.bytes_after == model[0].weight.to_blocks().numel()

    change = model[0].weight.dequantize() - base
    assert report["0"].error == pytest.approx(error(change, delta), rel=1e-3)
    survived = (change * delta).sum() / delta.square().sum()
    assert report.survived == pytest.approx(survived.item(), abs=1e-4)
    kind = gguf.GGMLQuantizationType[format.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize((base + delta).numpy(), kind), kind))
    if ((theirs - base) * delta).sum() > 0.9 * delta.square().sum():
        assert report.error < 1.05 * error(theirs - base, delta)
    assert report.survived == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k", "iq2_s", "int4", "nf4", "fp8", "q8_0"])
def test_the_default_keeps_a_twelfth_of_a_step(format):
    model, base, delta = with_small_lora(format)
    report = bake_lora(model)
    assert (model[0].weight.format, report["0"].has_more_bits) == ("q8_0", format != "q8_0")
    assert ("More bits, to keep it: 1 in q8_0" in str(report)) == (format != "q8_0")
    change = model[0].weight.dequantize() - base
    assert (change * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(3, "q4_k"), (0.6, "q5_k"), (0.3, "q6_k"), (0.01, "q8_0"), (5e-4, "f16")],
)
def test_the_default_spends_no_more_bits_than_the_delta_needs(steps, expected):
    model, _, _ = with_small_lora("q4_k", steps)
    report = bake_lora(model)
    assert (model[0].weight.format, report.lossy) == (expected, ())


def test_noise_at_the_size_asked_for_is_never_added_in_silence():
    model, _, _ = with_small_lora("q4_k")
    before = held(model)
    with pytest.raises(LoraWarning, match=r"1 of 1 weights: in all, (9|10)\d% of its delta surv"):
        bake_lora(model, "q4_k")
    assert held(model) == before
    assert bake_lora(model, "q8_0").survived == pytest.approx(1, abs=0.01)


def test_a_codebook_that_is_asked_for_says_what_it_loses():
    model, _, _ = with_small_lora("iq3_s")
    with pytest.warns(LoraWarning, match=r"in all, \d?\d% of its delta survives"):
        assert bake_lora(model, "iq3_s").survived < 0.5


def test_an_input_scale_and_order_stay():
    model, order = nn.Sequential(nn.Linear(256, 96, bias=False)), torch.randperm(256)
    weight = packmul.quantize(model[0].weight, "q4_0").with_input_order(order)
    weight = weight.with_input_scale(scale := torch.rand(256) + 0.5)
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    add_lora(model, factors("0", 96, 256, size=0.02))
    with pytest.warns(LoraWarning):
        report = bake_lora(model, "q4_0")
    assert report.survived == pytest.approx(1, abs=0.1)
    assert report.error < 3.5
    assert torch.equal(model[0].weight.input_order, order)
    assert torch.equal(model[0].weight.input_scale, scale)


@pytest.mark.parametrize("family", ["llama", "gpt2", "flux"])
@pytest.mark.parametrize("by_peft", [False, True])
def test_whole_models(family, by_peft, tmp_path):
    model, dense = pair(family)
    dense = with_peft(dense, family)
    if by_peft:
        with pytest.warns(packmul.DeltaWarning):
            model = with_peft(model, family).merge_and_unload()
    else:
        dense.save_pretrained(tmp_path)
        add_lora(model, tmp_path)
    report = bake_lora(model, "q8_0")
    assert set(tiny_models.formats(model).values()) == {"q4_0", "q8_0"}
    assert all_blocks(model).numel() > report.bytes_after
    with packmul.fallbacks("error"):
        assert error(output(model, family), output(dense, family)) < 0.03
    lines = str(report).splitlines()
    assert f"{report.survived:.1%} of the delta survives" in lines[0]
    assert max(report, key=lambda layer: layer.error).name in lines[2]
    assert len(lines) <= 13


def test_float_layers_wider_ones_and_ties():
    formats = {"q_proj": None, "o_proj": "f16"}
    model, _ = pair("llama", layer_formats=formats)
    attention, table = "model.layers.0.self_attn", model.model.embed_tokens.weight
    lora = factors(f"{attention}.q_proj") | factors(f"{attention}.o_proj") | factors("lm_head", 100)
    add_lora(model, lora)
    expected = output(model, "llama")
    report = bake_lora(model, "q6_k")
    assert [layer.format for layer in report] == [None, "f16", "q8_0"]  # rows of 64 take no q6_k
    assert type(model.get_submodule(f"{attention}.q_proj").weight) is nn.Parameter
    model.tie_weights()
    assert model.model.embed_tokens.weight is table
    assert error(output(model, "llama"), expected) < 0.01


def test_rounding_to_bfloat16_is_a_loss_too():
    model = nn.Sequential(nn.Linear(64, 64, dtype=torch.bfloat16))
    add_lora(model, factors("0"), scale=1e-3)
    with pytest.warns(LoraWarning, match="keep it as an adapter"):
        report = bake_lora(model)
    assert report.error > 0.5
    assert report.survived == pytest.approx(1, abs=0.1)


def test_a_scale_of_zero_keeps_the_bytes():
    model, base, _ = with_small_lora("q4_k")
    packmul.rescale_lora(model, "lora_1", 0)
    assert bake_lora(model).error == 0
    assert torch.equal(model[0].weight.dequantize(), base)
    assert list_loras(model) == {}


def test_experts_merged_by_peft():
    model, dense = pair("mixtral")
    options = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.warns(packmul.DeltaWarning):
        model = with_peft(model, None, **options).merge_and_unload()
    assert [layer.format for layer in bake_lora(model, "q8_0")] == ["q8_0"]
    expected = output(with_peft(dense, None, **options), "mixtral")
    assert error(output(model, "mixtral"), expected) < 0.01


def test_refusals_change_nothing():
    model = nn.Sequential(nn.Linear(256, 8), nn.Linear(256, 8))
    with pytest.raises(packmul.Error, match="no LoRA to bake"):
        bake_lora(model)
    raw = torch.zeros(8 * packmul.format_info("iq2_xs").block_bytes, dtype=torch.uint8)
    model[1].weight = nn.Parameter(packmul.from_blocks(raw, "iq2_xs", (8, 256)), False)
    add_lora(model, factors("0", 8, 256) | factors("1", 8, 256), name="style")
    before = held(model)
    with pytest.raises(packmul.Error, match="takes a format, and bakes what add_lora added"):
        bake_lora(model, "style")
    packmul.rescale_lora(model, "style", 1e30)
    with pytest.raises(packmul.Error, match=r"cannot bake '1.weight' \(the model is unchanged\)"):
        bake_lora(model, "f16")
    assert [size for _, size in held(model)] == [size for _, size in before]
    packmul.rescale_lora(model, "style", 1)
    assert bake_lora(model, "q8_0")["1"].error < 0.01
