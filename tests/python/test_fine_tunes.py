"""A delta of a fraction of a step survives each way of quantizing its weight again."""

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import llama_cpp_oracle as oracle
import packmul
from lora_models import randomize
from packmul.cli.run import DEFAULT_MODEL
from packmul.quantizers.fine_tunes import FineTune, search_for_old_scales
from packmul.quantizers.stochastic import can_redraw

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")

SAID = "More bits for fine-tuned weights"
TUNED = "model.layers.0.self_attn.o_proj.weight"
REDRAWN = [it for it in packmul.formats() if can_redraw(packmul.format_info(it))]


def survived(base, wanted, result):
    return float(((result - base) * (wanted - base)).sum() / (wanted - base).square().sum())


def tuned_weight(format, size=0.004, shape=(256, 512)):
    """With an adapter of rank 4 whose delta has this share of the weight's norm."""
    weight = packmul.quantize(0.05 * torch.randn(shape), format)
    weight.add_adapter("a", torch.randn(4, shape[1]), torch.randn(shape[0], 4), size * 0.05 / 2)
    return weight


def stored(path, name):
    """The format and the values, as the gguf package reads them."""
    (tensor,) = (it for it in gguf.GGUFReader(path).tensors if it.name == name)
    values = gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
    return tensor.tensor_type.name.lower(), torch.from_numpy(values).float()


def convert(source, format, **options):
    output = source.parent / "out.gguf"
    return output, packmul.convert(source, output, format, progress=False, **options)


def merged_llama(folder, format):
    """A packed model with a merged adapter, and one weight's values before and after."""
    oracle.save_llama(folder / "float", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model = packmul.from_pretrained(folder / "float", format, pure=True, progress=False)
    base = model.get_parameter(TUNED).dequantize()
    settings = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["o_proj"])
    model = randomize(peft.get_peft_model(model, settings), size=0.015).merge_and_unload()
    return model, base, model.get_parameter(TUNED).dequantize()


@pytest.mark.parametrize("format", sorted({*REDRAWN} - {"q1_0"}))
def test_quantize_keeps_a_delta(format):
    """Values beyond a group's last level cannot move, which costs most with few levels."""
    bits = packmul.format_info(format).bits
    weight = tuned_weight(format, size=2 ** -min(bits, 11) / 4)
    again = packmul.quantize(weight, format)
    kept = survived(weight.base().dequantize(), weight.dequantize(), again.dequantize())
    assert (again.format, again.adapters) == (weight.format, {})
    assert kept > (0.9 if bits > 3 else 0.8)
    # An MX block whose largest value sinks below a power of two has that value clipped.
    assert kept < 1.1 or format.startswith("mxfp")
    assert torch.equal(packmul.quantize(weight, format).to_blocks(), again.to_blocks())


@pytest.mark.parametrize("format", ["q4_k", "q5_k", "q6_k"])
def test_a_faint_fine_tune_survives_baking_and_converting(format, tmp_path):
    """Its change is a small part of a step of q8_0, whose noise hides its rank."""
    layer = nn.Linear(512, 256, bias=False)
    packmul.quantize_model(layer, format, pure=True, progress=False)
    base = layer.weight.dequantize()
    untuned = packmul.quantize(base, "q8_0").dequantize()
    assert FineTune.merged_into(untuned, format) is None

    change = torch.randn(32, 512), torch.randn(256, 32)
    layer.weight.add_adapter("a", *change, 0.0006 * float(base.std()) / 32**0.5)
    wanted = layer.weight.dequantize()
    assert packmul.bake_lora(layer)["weight"].format == "q8_0"
    packmul.save({"layer.weight": layer.weight}, source := tmp_path / "baked.safetensors")
    _, values = stored(convert(source, format)[0], "layer.weight")
    assert survived(base, wanted, values) == pytest.approx(1, abs=0.15)


def test_quantize_keeps_a_dense_delta_under_an_input_scale():
    scale = torch.rand(512) + 0.5
    weight = packmul.quantize(torch.randn(256, 512), "q4_0", input_scale=scale)
    weight += 0.01 * torch.randn(256, 512)
    again = packmul.quantize(weight, "q4_0", input_scale=scale).dequantize()
    kept = survived(weight.base().dequantize(), weight.dequantize(), again)
    assert kept == pytest.approx(1, abs=0.1)


def test_on_another_grid_rounding_stays_to_nearest():
    weight = tuned_weight("f16")
    expected = packmul.quantize(weight.dequantize(), "q4_k")
    assert torch.equal(packmul.quantize(weight, "q4_k").to_blocks(), expected.to_blocks())


@pytest.mark.parametrize("format", ["q4_0", "q4_k"])
@pytest.mark.parametrize("kept_as", ["delta", "baked", "float32", "bfloat16", "f16 GGUF"])
def test_convert_keeps_a_fine_tune_however_it_was_saved(format, kept_as, tmp_path):
    model, base, wanted = merged_llama(tmp_path, format)
    if kept_as == "baked":
        packmul.bake_lora(model)
    elif kept_as in ("float32", "bfloat16"):
        values = {name: weight.dequantize() for name, weight in model.state_dict().items()}
        (model := transformers.LlamaForCausalLM.from_pretrained(tmp_path / "float")).float()
        model.load_state_dict(values)
        model.to(getattr(torch, kept_as))
    model.save_pretrained(source := tmp_path / "tuned")
    if kept_as == "f16 GGUF":
        source = convert(source, "f16")[0].rename(tmp_path / "f16.gguf")

    output, report = convert(source, format)
    grown = [it.name for it in report.tensors if "fine-tuned" in (it.more_bits or "")]
    assert (grown, SAID in str(report)) == (["blk.0.attn_output.weight"], True)
    written, values = stored(output, *grown)
    assert (written, survived(base, wanted, values)) == ("q8_0", pytest.approx(1, abs=0.1))

    for options in ({"pure": True}, {"layer_formats": {"attn_output": format}}):
        written, values = stored(convert(source, format, **options)[0], *grown)
        assert (written, survived(base, wanted, values)) == (format, pytest.approx(1, abs=0.15))


def test_gpt2s_transposed_weights(tmp_path):
    config = transformers.GPT2Config(vocab_size=640, n_embd=256, n_layer=1, n_head=4)
    oracle.save_model(tmp_path / "float", config)
    model = packmul.from_pretrained(tmp_path / "float", "q4_0", pure=True, progress=False)
    weight = model.transformer.h[0].attn.c_proj.weight
    base = weight.dequantize()
    weight += 5e-4 * torch.randn(256, 256)
    model.save_pretrained(tmp_path / "tuned")
    output, _ = convert(tmp_path / "tuned", "q4_0", pure=True)
    _, values = stored(output, "blk.0.attn_output.weight")
    assert survived(base, weight.dequantize(), values.t()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("format", "size", "asked", "written"),
    [
        ("q4_k", 0.5, "q4_k", "q4_k"),
        ("q8_0", 0.004, "q4_k", "q4_k"),
        ("nf4", 0.004, "q4_k", "q8_0"),
    ],
)
def test_a_large_delta_or_a_wish_for_fewer_bits_keeps_the_size(
    format, size, asked, written, tmp_path
):
    weight = tuned_weight(format, size)
    packmul.save({"blocks.1.fc.weight": weight}, source := tmp_path / "m.safetensors")
    assert stored(convert(source, asked)[0], "blocks.1.fc.weight")[0] == written


def test_convert_says_what_a_codebook_loses(tmp_path):
    packmul.save({"fc.weight": tuned_weight("iq3_s", shape=(32, 256))}, tmp_path / "m.safetensors")
    _, report = convert(tmp_path / "m.safetensors", "iq3_s", pure=True)
    assert "The fine-tune of 1 tensors is lost in iq3_s" in str(report)


@pytest.mark.parametrize("format", ["q4_k", "nf4"])
@pytest.mark.parametrize("way", ["quantize_model", "folder", "GGUF"])
def test_packing_an_expanded_model_keeps_its_fine_tune(format, way, tmp_path):
    model, base, wanted = merged_llama(tmp_path, format)
    values = {name: weight.dequantize() for name, weight in model.state_dict().items()}
    for pure in (False, True):
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "float").float()
        model.load_state_dict(values)
        model.save_pretrained(source := tmp_path / "tuned")
        if way == "quantize_model":
            report = packmul.quantize_model(model, format, pure=pure, progress=False)
        else:
            source = source if way == "folder" else convert(source, "f32")[0]
            model = packmul.from_pretrained(source, format, pure=pure, progress=False)
            report = model.quantization_report
        weight = model.get_parameter(TUNED)
        assert (weight.format, SAID in str(report)) == (format if pure else "q8_0", not pure)
        assert survived(base, wanted, weight.dequantize()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("rank", [4, 256])
@pytest.mark.parametrize("size", [0.002, 0.01, 0.07])
@pytest.mark.parametrize("format", ["q3_k", "q4_0", "q4_1", "q4_k", "q5_0", "q8_0", "int4", "fp8"])
def test_a_fine_tune_of_a_calibrated_base_survives_its_floats(format, size, rank, dtype, tmp_path):
    """Without the calibration, the quantizer does not find the base's scales again."""
    importance = (1.5 * torch.randn(768)).exp()
    base = packmul.quantize(
        0.05 * torch.randn(256, 768), format, importance=importance
    ).dequantize()
    delta = torch.randn(256, rank) @ torch.randn(rank, 768)
    wanted = base + delta * size * base.norm() / delta.norm()
    layer = nn.Linear(768, 256, bias=False, dtype=dtype)
    layer.weight.data.copy_(wanted)
    packmul.save(layer.state_dict(), source := tmp_path / "m.safetensors")
    report = packmul.quantize_model(layer, format, progress=False)
    results = [layer.weight.dequantize(torch.float32)]
    if format.startswith("q"):
        results.append(stored(convert(source, format)[0], "weight")[1])
    assert (SAID in str(report)) == (layer.weight.format != format)
    for result in results:
        assert survived(base, wanted, result) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rank", [4, 256])
@pytest.mark.parametrize(
    ("format", "size"), [("q4_0", 0.09), ("q4_k", 0.08), ("nf4", 0.1), ("q5_k", 0.035)]
)
def test_a_change_of_a_third_of_a_step_leaves_enough_of_the_grid_to_find(format, size, rank):
    base = packmul.quantize(0.05 * torch.randn(256, 768), format).dequantize()
    delta = torch.randn(256, rank) @ torch.randn(rank, 768)
    wanted = base + delta * size * base.norm() / delta.norm()
    layer = nn.Linear(768, 256, bias=False)
    layer.weight.data.copy_(wanted)
    packmul.quantize_model(layer, format, progress=False)
    assert survived(base, wanted, layer.weight.dequantize()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "int4", "nf4", "fp8"])
def test_the_untouched_weights_of_a_calibrated_base_get_their_values_back(format, dtype, tmp_path):
    """The formats' fixed rules would move them by up to 5%."""
    importance = (1.5 * torch.randn(768)).exp()
    base = packmul.quantize(
        0.05 * torch.randn(256, 768), format, importance=importance
    ).dequantize()
    layer = nn.Linear(768, 256, bias=False, dtype=dtype)
    layer.weight.data.copy_(base)
    packmul.save(layer.state_dict(), source := tmp_path / "m.safetensors")
    packmul.quantize_model(layer, format, progress=False)
    results = [(layer.weight.format, layer.weight.dequantize(torch.float32))]
    if format.startswith("q"):
        results.append(stored(convert(source, format)[0], "weight"))
    for written, values in results:
        assert written == format
        assert (values - base).norm() < 0.005 * base.norm()


@pytest.mark.parametrize("method", ["importance", "gptq"])
def test_calibration_at_the_size_asked_for_keeps_a_fine_tune(method, tmp_path):
    model, base, wanted = merged_llama(tmp_path, "q4_k")
    model.save_pretrained(source := tmp_path / "tuned")
    oracle.byte_level_tokenizer(use_regex=True).save_pretrained(source)
    (text := tmp_path / "text.txt").write_text("\n".join(oracle.CORPUS), encoding="utf-8")
    options = {"calibration": text, "calibration_tokens": 1024, "method": method}
    output, _ = convert(source, "q4_k", pure=True, **options)
    written, values = stored(output, "blk.0.attn_output.weight")
    assert (written, survived(base, wanted, values)) == ("q4_k", pytest.approx(1, abs=0.15))
    output, _ = convert(source, None, bits=5, **options)
    _, values = stored(output, "blk.0.attn_output.weight")
    assert survived(base, wanted, values) == pytest.approx(1, abs=0.25)

    layer = nn.Linear(256, 256)
    layer.weight.data.copy_(wanted)
    options = {"calibration": [torch.randn(1024, 256)], "method": method, "progress": False}
    packmul.quantize_model(layer, "q4_k", pure=True, **options)
    assert survived(base, wanted, layer.weight.dequantize()) == pytest.approx(1, abs=0.15)


def test_a_budget_on_another_grid_rounds_by_its_calibration():
    """The plan starts from q8_0, on whose grid this fine-tune lies."""
    values, x = tuned_weight("q8_0", size=0.001).dequantize(), torch.randn(1024, 512)
    layers = [nn.Linear(512, 256) for _ in range(2)]
    for layer in layers:
        layer.weight.data.copy_(values)
    report = packmul.quantize_model(layers[0], bits=4.6, calibration=x, progress=False)
    packmul.quantize_model(layers[1], report["weight"].format, calibration=x, progress=False)
    assert torch.equal(*(layer.weight.to_blocks() for layer in layers))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_loading_an_expanded_fine_tune_into_a_packed_layer_keeps_it(is_transposed):
    weight = tuned_weight("q4_k")
    weight = weight.t() if is_transposed else weight
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight.base(), requires_grad=False)
    layer.load_state_dict({"weight": weight.dequantize().contiguous()})
    assert layer.weight.format == "q4_k"
    torch.testing.assert_close(layer.weight.dequantize(), weight.dequantize(), rtol=0, atol=1e-7)


def test_a_merge_by_copy_is_kept():
    weight = packmul.quantize(torch.randn(256, 512), "q4_0")
    wanted = weight + 0.002 * torch.randn(256, 4) @ torch.randn(4, 512)
    weight.copy_(wanted)
    torch.testing.assert_close(weight.dequantize(), wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize("former", [None, "q4_0", "q4_k", "q5_k", "nf4", "tq2_0"])
@pytest.mark.parametrize("format", ["q4_0", "q4_k", "nf4"])
def test_weights_without_a_fine_tune_are_rounded_as_ever(former, format, dtype):
    """Neither lying on a grid nor having a low rank is enough."""
    values = torch.randn(256, 8) @ torch.randn(8, 512) * 0.01 + torch.randn(256, 512) * 0.01
    values = values if former is None else packmul.quantize(values, former).dequantize()
    layer = nn.Linear(512, 256, dtype=dtype)
    layer.weight.data.copy_(values)
    expected = packmul.quantize(layer.weight, format)
    packmul.quantize_model(layer, format, pure=True, progress=False)
    assert torch.equal(layer.weight.to_blocks(), expected.to_blocks())


@pytest.mark.parametrize("shape", [(16, 256), (64, 768)])
@pytest.mark.parametrize("peak", [0.7, 0.99])
def test_uniform_weights_lie_near_no_grid(format, peak, shape):
    """Their largest values set an MX block's scale, and may lie just below a power of two."""
    values = peak * (2 * torch.rand(shape) - 1)
    assert FineTune.merged_into(values, format) is None
    assert search_for_old_scales(values, format) is None


def test_a_real_fine_tune_keeps_its_gain_in_each_export(tmp_path):
    tokenizer = packmul.load_tokenizer(DEFAULT_MODEL)
    tokens = tokenizer(
        "Marrow Bay's ferry leaves at nine past four.", return_tensors="pt"
    ).input_ids
    packed = packmul.from_pretrained(DEFAULT_MODEL, "q4_k", progress=False)
    model = peft.get_peft_model(packed, peft.LoraConfig(r=4))
    optimizer = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], 1e-3)

    def loss(model):
        return model(tokens, labels=tokens).loss

    before = loss(model).item()
    for _ in range(8):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    enough = before - 0.9 * (before - loss(model).item())
    assert enough < before - 0.5
    model = model.merge_and_unload()
    model.save_pretrained(tmp_path / "tuned")
    output, _ = convert(tmp_path / "tuned", "q4_k_m")
    assert loss(packmul.from_pretrained(output, progress=False)) < enough
    packmul.bake_lora(model)
    assert loss(model) < enough
