"""A setting or a tensor that changes a checkpoint's arithmetic is applied or refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import packmul
from accuracy import error
from packmul.cli.main import main
from tiny_models import build, output

pytestmark = pytest.mark.usefixtures("exact")

GPTQMODEL = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
CODES = torch.linspace(-448, 448, 32 * 64).view(32, 64).to(torch.float8_e4m3fn)
FP8 = {"a.weight": CODES, "a.weight_scale": torch.tensor(0.01)}


def write(folder, tensors, settings=None, config=None):
    save_file({key: it.contiguous() for key, it in tensors.items()}, folder / "model.safetensors")
    if settings is not None:
        config = (config.to_dict() if config else {}) | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def described(**settings):
    text = json.dumps({"format": "float8_e4m3fn", **settings})
    return {"a.comfy_quant": torch.tensor(list(text.encode()), dtype=torch.uint8)}


def with_divisors(model, tile_of):
    """The checkpoint as GPTQModel lays it out. The model gets the values that this stands for."""
    stored = {key: it.clone() for key, it in model.state_dict().items()}
    for name, layer in model.named_modules():
        is_conv1d = isinstance(layer, transformers.Conv1D)
        if ".0." not in name or not (is_conv1d or isinstance(layer, nn.Linear)):
            continue
        weight = layer.weight.data.t() if is_conv1d else layer.weight.data
        height, width = tile_of(name, *weight.shape)
        divisors = 448 / nn.functional.max_pool2d(weight.abs()[None], (height, width))[0]
        spread = torch.kron(divisors, torch.ones(height, width))
        codes = stored[f"{name}.weight"] = (weight * spread).to(torch.float8_e4m3fn)
        is_tiled = width < weight.shape[1] or 1 < height < len(weight)
        stored[f"{name}.weight_scale_inv"] = divisors if is_tiled else divisors.squeeze()
        weight.copy_(codes.float() / spread)
    return stored


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("settings", "tile_of"),
    [
        (GPTQMODEL, lambda _, rows, columns: (1, columns)),
        ({"quant_method": "fp8", "weight_scale_method": "tensor"}, lambda _, *shape: shape),
        (GPTQMODEL | {"weight_block_size": [16, 32]}, lambda *_: (16, 32)),
        (
            GPTQMODEL | {"dynamic": {r"+:.*\.mlp\.": {"weight_block_size": [8, 16]}}},
            lambda name, rows, columns: (8, 16) if "mlp" in name else (1, columns),
        ),
    ],
    ids=["row", "tensor", "block", "dynamic"],
)
def test_gptqmodels_fp8_scales_divide(settings, tile_of, family, tmp_path):
    model = build(family)
    model.config.architectures = [type(model).__name__]
    write(tmp_path, with_divisors(model, tile_of), settings, model.config)
    loaded = packmul.from_pretrained(tmp_path, progress=False)
    assert "fp8" in {getattr(it, "format", None) for it in loaded.parameters()}
    assert error(output(loaded, family), output(model, family)) < 1e-5


def test_divisors_are_known_by_the_tools_own_file_and_refused_without_it(tmp_path):
    write(tmp_path, {"a.weight": CODES, "a.weight_scale_inv": torch.tensor(512.0)})
    with pytest.raises(packmul.Error, match="large enough to be a divisor"):
        packmul.load(tmp_path)["a.weight"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQMODEL))
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert torch.equal(packmul.load(tmp_path)["a.weight"].dequantize(), CODES.float() / 512)


def test_a_divisor_of_zero_is_refused(tmp_path):
    write(tmp_path, {"a.weight": CODES, "a.weight_scale_inv": torch.zeros(32)}, GPTQMODEL)
    with pytest.raises(packmul.Error, match="must be positive"):
        packmul.load(tmp_path)["a.weight"]


@pytest.mark.parametrize("marks", [{}, described()], ids=["ModelOpt", "ComfyUI"])
def test_a_smoothing_vector_multiplies_the_inputs(marks, tmp_path):
    smoothing, x = torch.rand(64) + 0.5, torch.randn(3, 64)
    model = nn.ModuleDict({"a": nn.Linear(64, 32, bias=False)})
    packmul.load_into(model, write(tmp_path, FP8 | marks | {"a.pre_quant_scale": smoothing}))
    assert error(model.a(x), (x * smoothing) @ (CODES.float() * 0.01).t()) < 1e-5


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("fp8", "weight_scale_semantics", "logarithm"),
        ("fp8", "expert_dtype", "fp4"),
        ("fp8", "rotation_config", {"block_size": 32}),
        ("awq", "rotation", "hadamard"),
        ("gptq", "rotation", "random"),
        ("gptq", "adapter", {"name": "lora", "path": "eora", "rank": 8}),
        ("compressed-tensors", "spinquant_config", {"r4": True}),
        ("compressed-tensors", "moe_sparsity_config", {"method": "novice"}),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(method, key, value, tmp_path):
    write(tmp_path, FP8, {"quant_method": method, key: value}, build("llama").config)
    for load in (packmul.load, packmul.from_pretrained):
        with pytest.raises(packmul.Error, match=f"{key} is"):
            load(tmp_path)


def test_two_layouts_of_gptq_at_once_are_refused(tmp_path):
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq"}
    with pytest.raises(packmul.Error, match="contradict"):
        packmul.load(write(tmp_path, FP8, settings | {"format": "gptq_v2"}))
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with pytest.raises(packmul.Error, match=r"quantize_config\.json says 'gptq_v2'"):
        packmul.load(write(tmp_path, FP8, settings))


@pytest.mark.parametrize("settings", [{"convrot": True}, {"params": {"convrot": True}}])
def test_comfyuis_rotation_is_refused(settings, tmp_path):
    with pytest.raises(packmul.Error, match="convrot is True"):
        packmul.load(write(tmp_path, FP8 | described(**settings)))


@pytest.mark.parametrize("role", ["weight_zp", "weight_global_scale", "had_K", "input_scale"])
def test_an_unknown_part_of_a_quantized_layer_is_refused(role, tmp_path):
    write(tmp_path, FP8 | {f"a.{role}": torch.ones(64)})
    with pytest.raises(packmul.Error, match=rf"'a\.{role}' \(F32\) has no place in fp8's layout"):
        packmul.load(tmp_path)


def test_a_scale_for_each_input_is_no_hint_in_a_gguf(tmp_path):
    tensors = {"weight": torch.ones(32, 64), "input_scale": torch.ones(64)}
    packmul.save(tensors, tmp_path / "m.gguf")
    with pytest.raises(packmul.Error, match=r"no place for 1 .*input_scale"):
        packmul.load_into(nn.Linear(64, 32, bias=False), tmp_path / "m.gguf")


def test_float_weights_with_a_folded_rotation_are_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    (tmp_path / "hadamard_packing.json").write_text('{"kind": "hadamard-weight-fold"}')
    for use in (packmul.load, packmul.from_pretrained, lambda it: packmul.convert(it, it / "m")):
        with pytest.raises(packmul.Error, match=r"hadamard_packing\.json: .* rotated"):
            use(tmp_path)


def test_convert_refuses_a_lone_file_with_any_scale_or_rotation(tmp_path):
    file = (
        write(tmp_path, {"a.weight": CODES, "a.qscale_weight": torch.ones(1)}) / "model.safetensors"
    )
    with pytest.raises(packmul.Error, match="already quantized"):
        packmul.convert(file, tmp_path / "m.gguf")
    (write(tmp_path, {"a.weight": CODES.float()}) / "hadamard_packing.json").write_text("{}")
    with pytest.raises(packmul.Error, match="rotated"):
        packmul.convert(file, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**6},
        {"model_type": "gpt2", "n_layer": 10**6},
        {"model_type": "mixtral", "num_local_experts": 10**9},
        {"model_type": "resnet", "depths": [2, 10**6]},
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**6}},
        {"num_labels": 10**10},
    ],
    ids=lambda change: list(change)[-1],
)
def test_counts_beyond_any_model_are_refused_at_once(change, tmp_path, capsys):
    build("llama").save_pretrained(tmp_path)
    config, limit = tmp_path / "config.json", "and packmul reads at most"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    (tmp_path / "tokenizer.json").write_text("{}")
    for load in (packmul.from_pretrained, packmul.load_tokenizer):
        with pytest.raises(packmul.Error, match=rf"config\.json: .* {limit}"):
            load(tmp_path)
    folder = str(tmp_path)
    for command in (["run", folder], ["convert", folder, f"{folder}/m.gguf"]):
        assert main(command) != 0
        assert limit in capsys.readouterr().err


def test_counts_are_limited_in_options_and_in_compare(tmp_path, capsys):
    build("llama").save_pretrained(tmp_path)
    with pytest.raises(packmul.Error, match="num_hidden_layers is 1,025"):
        packmul.from_pretrained(tmp_path, num_hidden_layers=1025)
    packmul.save({"token_embd.weight": torch.ones(4, 32)}, tmp_path / "m.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000}')
    assert main(["compare", str(tmp_path), str(tmp_path / "m.gguf")]) != 0
    assert "reads at most 1,024" in capsys.readouterr().err
