"""Other tools' quantized checkpoints, which their own packages write in `published_writers.py`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import packmul
from accuracy import error
from hub_stand_in import serving
from packmul import PackedTensor
from packmul.cli.main import main

FORMATS = {
    "awq": "int4",
    "bnb-fp4": "bnb_fp4",
    "bnb-fp4-double": "bnb_fp4",
    "bnb-int8": "int8",
    "bnb-nf4": "nf4",
    "bnb-nf4-double": "nf4",
    "bnb-spanning": "nf4",
    "comfy-e4m3": "fp8",
    "comfy-e5m2": "fp8_e5m2",
    "ct-fp8-block": "fp8",
    "ct-fp8-channel": "fp8",
    "ct-fp8-tensor": "fp8",
    "ct-int3-zeros": "int3",
    "ct-int4": "int4",
    "ct-int4-zeros": "int4",
    "ct-int8-channel": "int8",
    "ct-int8-zeros": "int8",
    "ct-mixed": "fp8 int4 int8",
    "ct-mxfp4": "mxfp4",
    "ct-mxfp8": "mxfp8",
    "ct-nvfp4": "nvfp4",
    "ct-w4a8": "int4",
    "ct-w8a8": "int8",
    "ct-w8a8-zeros": "int8",
    "fp8-block": "fp8",
    "fp8-e8m0": "fp8",
    "fp8-ragged": "fp8",
    "fp8-row": "fp8",
    "fp8-stacks": "fp8",
    "fp8-tensor": "fp8",
    "gpt-oss": "mxfp4",
    "gptq-2": "int2",
    "gptq-3": "int3",
    "gptq-4": "int4",
    "gptq-8": "int8",
    "gptq-act-order": "int4",
    "gptq-dynamic": "int4 int8",
}
# NVFP4's tensor scale is a divisor, and bitsandbytes has 1 / 127 to seven digits.
TOLERANCES = {"ct-nvfp4": 3e-7, "bnb-int8": 1e-6}
LAYER = "model.layers.0.mlp.down_proj"
WEIGHT = f"{LAYER}.weight"
TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35]])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    command = [sys.executable, Path(__file__).with_name("published_writers.py"), folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def edited(written, tmp_path):
    """Copies a checkpoint, with functions for some of LAYER's parts, and other settings."""

    def edit(case, parts=(), **settings):
        folder = shutil.copytree(written / case, tmp_path / case)
        tensors = stored(folder)
        for role, change in dict(parts).items():
            old = tensors.pop(f"{LAYER}.{role}", None)
            if change is not None:
                tensors[f"{LAYER}.{role}"] = change(old).contiguous()
        store(tensors, folder)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return edit


def stored(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def store(tensors, folder, name="model.safetensors", **options):
    safetensors.torch.save_file(tensors, folder / name, **options)
    return folder / name


def expected(folder):
    return torch.load(folder / "expected.pt")


def values(weight):
    return weight.dequantize(torch.float32) if isinstance(weight, PackedTensor) else weight


def shard(folder, names):
    """Deals the tensors out, so that each layer's parts lie in different files."""
    tensors = stored(folder)
    places = {key: names[number % len(names)] for number, key in enumerate(sorted(tensors))}
    for name in names:
        store({key: it for key, it in tensors.items() if places[key] == name}, folder, name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )


def move_settings(folder, name, **settings):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    if name is not None:
        (folder / name).write_text(json.dumps(settings))


def float_twin(folder, scratch):
    """transformers' own model of the values that the scheme's package decodes."""
    twin = shutil.copytree(folder, scratch / "twin")
    store({key: it.contiguous() for key, it in expected(folder).items()}, twin)
    move_settings(twin, None)
    return transformers.AutoModelForCausalLM.from_pretrained(twin)


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def loaded(folder, *format, **options):
    return packmul.from_pretrained(folder, *format, progress=False, **options)


@pytest.mark.parametrize("case", FORMATS)
def test_weights_have_the_values_of_their_own_package(case, written, forbid_dequantize):
    forbid_dequantize()
    wanted = expected(written / case)
    with packmul.load(written / case) as file:
        weights = {name: file[name] for name in file if name in wanted}
        assert all(name.endswith(".bias") for name in set(file) - set(wanted))
        assert weights.keys() == wanted.keys()
        packed = {name: it for name, it in weights.items() if isinstance(it, PackedTensor)}
        for name, weight in packed.items():
            assert (file.info(name).format, file.info(name).shape) == (weight.format, weight.shape)
    assert {it.format for it in packed.values()} == set(FORMATS[case].split())
    for name, weight in weights.items():
        tolerance = TOLERANCES.get(case, 0)
        torch.testing.assert_close(values(weight), wanted[name], rtol=tolerance, atol=0)
    for weight in packed.values():
        matrix = weight[1].t() if weight.ndim == 3 else weight
        x = torch.randn(3, matrix.shape[1])
        assert error(F.linear(x, matrix), F.linear(x, values(matrix))) < 0.02


@pytest.mark.parametrize(
    "case",
    [
        *("awq", "gptq-act-order", "ct-mixed", "ct-nvfp4", "fp8-ragged", "bnb-spanning"),
        *("bnb-int8", "gptq-gpt2", "bnb-gpt2", "comfy-e4m3", "fp8-experts", "fp8-stacks"),
        *("gpt-oss", "awq-experts", "bnb-experts", "ct-fp8-experts"),
    ],
)
def test_a_model_runs_and_saves(case, written, tmp_path, exact, forbid_dequantize):
    forbid_dequantize()
    model = loaded(written / case)
    twin = float_twin(written / case, tmp_path)
    assert error(logits(model), logits(twin)) < 1e-4
    assert model.generation_config.repetition_penalty == 1.5
    assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (1, 9)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    formats = {k: v.format for k, v in model.named_parameters() if isinstance(v, PackedTensor)}
    matrices = [k for k, v in model.named_parameters() if v.ndim > 1 and "bias" not in k]
    assert {k for k in matrices if ".mlp." in k and "_proj" in k} <= formats.keys()

    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "packmul"
    again = loaded(tmp_path / "saved")
    assert torch.equal(logits(again), logits(model))
    assert all(again.get_parameter(name).format == it for name, it in formats.items())


def test_nvfp4_experts_keep_their_values_in_a_wider_format(written):
    with pytest.warns(UserWarning, match="joined as fp8"):
        stack = loaded(written / "ct-nvfp4-experts").model.layers[0].mlp.experts.down_proj
    file = packmul.load(written / "ct-nvfp4-experts")
    names = (f"model.layers.0.block_sparse_moe.experts.{it}.w2.weight" for it in range(12))
    wanted = torch.stack([values(file[name]) for name in names])
    torch.testing.assert_close(values(stack), wanted, rtol=3e-7, atol=0)


def test_experts_with_orders_of_their_own_are_refused(written):
    with pytest.raises(packmul.Error, match=r"experts\.0\.w1\.weight and 23 more.*act-order"):
        loaded(written / "gptq-act-order-experts")


def test_options_of_from_pretrained(written):
    folder = written / "gptq-8"
    model, info = loaded(folder, dtype="bfloat16", use_cache=False, output_loading_info=True)
    assert (model.dtype, model.config.use_cache) == (torch.bfloat16, False)
    assert not any(info.values())
    assert error(logits(model), logits(loaded(folder))) < 0.05
    assert {it.format for it in loaded(folder, "q4_0", pure=True).quantization_report} == {"q4_0"}
    with pytest.raises(packmul.Error, match="'colour' is neither"):
        loaded(folder, colour=1)
    with pytest.raises(packmul.Error, match="takes no quantization_config"):
        loaded(folder, quantization_config=packmul.PackmulConfig("q8_0"))


def test_the_compute_type_is_the_configured_one(edited):
    folder = edited("awq")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    assert packmul.load(folder)[WEIGHT].dtype == loaded(folder).dtype == torch.float16
    assert packmul.load(folder, dtype=torch.float32)[WEIGHT].dtype == torch.float32


def test_load_into_stacks_experts(written):
    config = transformers.AutoConfig.from_pretrained(written / "awq-experts")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    packmul.load_into(model, written / "awq-experts", progress=False)
    assert torch.equal(logits(model), logits(loaded(written / "awq-experts")))


def test_load_into_leaves_a_model_that_saves(written, tmp_path):
    config = transformers.AutoConfig.from_pretrained(written / "awq")
    model = transformers.LlamaForCausalLM(config)
    packmul.load_into(model, written / "awq", progress=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(loaded(tmp_path)), logits(model))


def test_a_bias_without_a_place_is_passed_over_only_if_zero(edited):
    with pytest.raises(packmul.Error, match=r"no place for 1 of its tensors .*down_proj\.bias"):
        loaded(edited("gptq-4", {"bias": lambda zeros: zeros + 1}))


def test_gptq_v2_stores_the_zero_points_themselves(edited):
    folder = edited("gptq-4", {"qzeros": lambda it: it + 0x11111111}, checkpoint_format="gptq_v2")
    assert torch.equal(values(packmul.load(folder)[WEIGHT]), expected(folder)[WEIGHT])


def test_an_all_ones_zero_point_of_gptq_v1_is_zero(edited):
    weight = packmul.load(edited("gptq-4", {"qzeros": lambda it: it | -1}))[WEIGHT]
    assert values(weight).min() >= 0 < values(weight).max()


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_gptqmodels_v1_zero_points_borrow_from_their_neighbours(bits, ones, edited):
    """It makes v1 of v2 by this subtraction."""
    with_zeros = {"qzeros": lambda it: (it + ones) & ~0x00FF00FF}
    meta = {"quantizer": ["gptqmodel:7.7.0"]}
    folder = edited(f"gptq-{bits}", with_zeros, checkpoint_format="gptq_v2", meta=meta)
    wanted = values(packmul.load(folder)[WEIGHT])
    shutil.rmtree(folder)
    edited(f"gptq-{bits}", {"qzeros": lambda it: with_zeros["qzeros"](it) - ones}, meta=meta)
    assert torch.equal(values(packmul.load(folder)[WEIGHT]), wanted)


def test_compressed_tensors_groups_may_be_out_of_order(written, edited):
    order = torch.randperm(160)
    shifts = 4 * torch.arange(8)

    def shuffled(words):
        codes = (words[..., None] >> shifts & 15).flatten(1)[:, order]
        return (codes.view(64, -1, 8) << shifts).sum(-1).int()

    parts = {"weight_packed": shuffled, "weight_g_idx": lambda _: (order // 32).int()}
    folder = edited("ct-int4-zeros", parts)
    assert torch.equal(values(packmul.load(folder)[WEIGHT]), expected(folder)[WEIGHT][:, order])


def test_nvfp4_need_not_fill_its_last_block(written, edited):
    parts = {"weight_packed": lambda it: it[:3, :24], "weight_scale": lambda it: it[:3, :3]}
    weight, whole = (
        packmul.load(it)[WEIGHT] for it in (edited("ct-nvfp4", parts), written / "ct-nvfp4")
    )
    assert torch.equal(values(weight), values(whole)[:3, :48])


def test_bitsandbytes_need_not_fill_its_last_block(edited):
    def reshaped(text):
        state = json.loads(bytes(text.tolist())) | {"shape": [5, 21]}
        return as_bytes(state)

    parts = {"weight": lambda it: it[:53], "weight.absmax": lambda it: it[:2]}
    folder = edited("bnb-nf4", parts | {"weight.quant_state.bitsandbytes__nf4": reshaped})
    wanted = expected(folder)[WEIGHT].flatten()[:105].view(5, 21)
    assert torch.equal(values(packmul.load(folder)[WEIGHT]), wanted)


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("form", ["marker", "metadata", "tensor", "cast"])
def test_scaled_fp8_of_comfyui(form, kind, tmp_path, exact, forbid_dequantize):
    forbid_dequantize()
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(32, 48), nn.Linear(48, 8))
    described, prefix = {"format": str(kind).removeprefix("torch.")}, "model.diffusion_model."
    tensors, metadata = {prefix + k: v.clone() for k, v in model.state_dict().items()}, {}
    scale = torch.tensor(1.0 if form == "cast" else 0.01)
    for index in (0, 2):
        layer = f"{prefix}{index}."
        codes = tensors[f"{layer}weight"] = (model[index].weight.data / scale).to(kind)
        model[index].weight.data = codes.float() * scale
        if form == "marker":
            tensors |= {f"{layer}scale_weight": scale.clone(), f"{layer}scale_input": scale * 7}
            tensors[f"{prefix}scaled_fp8"] = torch.empty(0, dtype=kind)
        elif form != "cast":
            tensors |= {f"{layer}weight_scale": scale.clone(), f"{layer}input_scale": scale * 7}
        if form == "tensor":
            tensors[f"{layer}comfy_quant"] = as_bytes(described)
    if form == "marker":
        tensors[f"{prefix}3.scale_weight"] = torch.tensor([2.0])
        model[3].weight.data *= 2
    if form == "metadata":
        metadata["_quantization_metadata"] = json.dumps({"layers": dict.fromkeys("02", described)})
    x = torch.randn(2, 4, 4, 4)
    wanted = model(x)
    packmul.load_into(model.to("meta"), store(tensors, tmp_path, metadata=metadata), progress=False)
    assert model[2].weight.format == ("fp8" if kind == torch.float8_e4m3fn else "fp8_e5m2")
    assert error(model(x).detach(), wanted.detach()) < 1e-5


def test_another_format_of_comfyui_is_refused(tmp_path):
    tensors = {"a.weight": torch.zeros(4, 8, dtype=torch.uint8), "a.weight_scale": torch.ones(1)}
    store(tensors | {"a.comfy_quant": as_bytes({"format": "nvfp4"})}, tmp_path)
    with pytest.raises(packmul.Error, match=r"'a\.comfy_quant': format is 'nvfp4'"):
        packmul.load(tmp_path)


def test_scales_of_activations_are_set_aside(written):
    file = packmul.load(written / "ct-w8a8")
    assert f"{LAYER}.input_scale" in file.set_aside
    assert f"{LAYER}.input_scale" not in file
    assert file[WEIGHT].input_scale is None


@pytest.mark.parametrize("first", [0, 1])
def test_parts_lie_in_any_shards(first, written, edited):
    folder = edited("gptq-act-order")
    names = [f"model-{first + it:05}-of-{first + 2:05}.safetensors" for it in range(3)]
    shard(folder, names)
    for source in (folder, folder / names[1]):
        assert torch.equal(values(packmul.load(source)[WEIGHT]), expected(folder)[WEIGHT])
    assert torch.equal(logits(loaded(folder)), logits(loaded(written / "gptq-act-order")))
    (folder / names[2]).unlink()
    with pytest.raises(packmul.Error, match=f"its part '{names[2]}' is missing"):
        loaded(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("case", ["gptq-4", "awq", "float"])
def test_settings_in_any_file_and_encoding(case, encoding, written, edited):
    folder = edited("awq" if case == "float" else case)
    wanted = logits(loaded(folder))
    if case == "gptq-4":
        move_settings(folder, "quantize_config.json", bits=4, group_size=64)
    elif case == "awq":
        move_settings(folder, "quant_config.json", w_bit=4, q_group_size=32, version="GEMM")
    else:
        move_settings(folder, None)
        store({key: it.contiguous() for key, it in expected(folder).items()}, folder)
    shard(folder, ["a.safetensors", "b.safetensors"])
    model = loaded(folder)
    for file in folder.glob("*.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n"
        )
    assert torch.equal(values(packmul.load(folder)[WEIGHT]), expected(folder)[WEIGHT])
    assert error(logits(model), wanted) < 0.05
    assert (model.generation_config.repetition_penalty, model.name_or_path) == (1.5, str(folder))


def test_a_repository_gives_its_settings_and_shards(edited, tmp_path, run_python):
    folder = edited("gptq-4")
    move_settings(folder, "quantize_config.json", bits=4, group_size=64)
    shard(folder, [f"model-0000{it}-of-00001.safetensors" for it in range(2)])
    code = f"""
        import packmul
        file = packmul.load("org/model", revision="v1", cache_dir={str(tmp_path / "a")!r})
        print(file[{WEIGHT!r}].format)
        for is_offline in (False, True):
            model = packmul.from_pretrained("org/model", revision="v1", local_files_only=is_offline)
            print(model.get_parameter({WEIGHT!r}).format)
            print(model.generation_config.repetition_penalty)
    """
    with serving({it.name: it.read_bytes() for it in folder.iterdir()}, tmp_path) as variables:
        assert run_python(code, **variables).split() == ["int4", *["int4", "1.5"] * 2]


@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("awq", {"quant_method": None}, "quant_method is missing"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"group_size": 0}, "group_size is 0"),
        ("awq", {"group_size": 64}, r"scales' has the shape \[5, 64\], and must have \[3, 64\]"),
        ("awq", {"quant_method": "gptq"}, r"scales' has the shape"),
        ("awq", {"quant_method": "fp8"}, r"qweight' \(I32\) has no place in fp8's layout"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq-4", {"bits": 5}, "bits is 5"),
        ("gptq-4", {"bits": 8}, r"qweight' has the shape"),
        ("gptq-4", {"dynamic": {"(": {}}}, "is no regular expression"),
        ("ct-int4", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("ct-int4", {"config_groups": {}}, "is in none of the config_groups"),
        ("ct-int4", {"config_groups": []}, "must be a JSON object"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_scale_inv' has the shape"),
    ],
)
def test_wrong_settings_are_refused_by_name(case, settings, cause, edited):
    folder = edited(case, **settings)
    for load in (packmul.load, loaded):
        with pytest.raises(packmul.Error, match=cause) as refusal:
            load(folder)
        assert str(folder) in str(refusal.value)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [('"awq"}', "quantization_config is 'awq'"), ("[]}", "must be a JSON object"), ("{", "line 1")],
)
def test_a_damaged_configuration_is_refused_by_name(ending, cause, edited):
    folder = edited("awq")
    (folder / "config.json").write_text('{"model_type": "llama", "quantization_config": ' + ending)
    for load in (packmul.load, loaded):
        with pytest.raises(packmul.Error, match=f"config.json: .*{cause}"):
            load(folder)


def test_shards_without_their_index_say_so(edited):
    shard(folder := edited("awq"), ["a.safetensors", "b.safetensors"])
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(packmul.Error, match=r"no model\.safetensors\.index\.json"):
        loaded(folder)


@pytest.mark.parametrize(
    ("case", "role", "change", "cause"),
    [
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qweight", None, "is missing"),
        ("awq", "qweight", torch.Tensor.long, "is I64, and must be I32"),
        ("awq", "scales", lambda it: it / 0, "holds NaN or Inf"),
        ("awq", "weight", lambda _: torch.ones(64, 160), "a second time"),
        ("gptq-4", "scales", torch.t, "has the shape"),
        ("gptq-act-order", "g_idx", None, "is missing"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "does not give each group 64 columns"),
        ("ct-int4", "weight_shape", None, "is missing"),
        ("ct-int4", "weight_packed", lambda it: it[1:], "has the shape"),
        ("ct-int4-zeros", "weight_zero_point", None, "is missing"),
        ("ct-w8a8", "weight_scale", None, "is missing"),
        ("ct-w8a8", "weight", torch.Tensor.float, "save the model compressed"),
        ("ct-nvfp4", "weight_global_scale", torch.zeros_like, "must be positive"),
        ("ct-mxfp4", "weight_scale", lambda it: it | 255, "holds NaN"),
        ("fp8-block", "weight_scale_inv", None, "is missing"),
        ("fp8-block", "weight", lambda it: torch.full_like(it, torch.nan), "cannot be packed"),
        ("bnb-nf4", "weight.absmax", lambda it: it[1:], "has the shape"),
        ("bnb-nf4", "weight", lambda it: it[1:], "has 4095 bytes"),
        ("bnb-nf4", "weight.quant_map", lambda it: it.flip(0), "is not the table of nf4"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", lambda it: it[1:], "not valid JSON"),
        ("bnb-nf4-double", "weight.nested_absmax", None, "is missing"),
        ("bnb-int8", "weight_format", lambda it: it + 2, "tiled layout"),
    ],
)
def test_damaged_layers_are_refused_by_name(case, role, change, cause, edited):
    folder = edited(case, {role: change})
    with pytest.raises(packmul.Error, match=cause) as refusal:
        packmul.load(folder)[WEIGHT]
    assert f"{folder / 'model.safetensors'}: " in str(refusal.value)
    assert f"'{LAYER}.{role}'" in str(refusal.value)


@pytest.mark.parametrize("case", ["awq", "ct-int4", "ct-w8a8", "ct-nvfp4"])
def test_a_file_that_needs_its_settings_says_so(case, written, tmp_path):
    with pytest.raises(packmul.Error, match=r"no config\.json or quantize_config\.json beside"):
        packmul.load(shutil.copy(written / case / "model.safetensors", tmp_path))


@pytest.mark.parametrize("case", ["bnb-nf4", "fp8-ragged", "ct-fp8-channel", "gpt-oss"])
def test_other_files_tell_their_own_scheme(case, written, edited):
    folder = edited(case)
    move_settings(folder, None)
    assert torch.equal(logits(loaded(folder)), logits(loaded(written / case)))


def test_a_float_file_beside_any_settings_loads(edited):
    adapter = store({"a": torch.ones(2)}, edited("awq", quant_method="hqq"), "adapter.safetensors")
    assert list(packmul.load(adapter)) == ["a"]


def test_a_checkpoint_saves_as_packmuls_own(written, tmp_path):
    with packmul.load(written / "gptq-3") as file:
        packmul.save(file, tmp_path / "own.safetensors")
        assert torch.equal(values(file.read_rows(WEIGHT, 2, 5)), values(file[WEIGHT])[2:5])
    own = packmul.load(tmp_path)[WEIGHT]
    assert torch.equal(values(own), expected(written / "gptq-3")[WEIGHT])


def test_inspect_shows_weights_and_needs_no_pytorch(written, run_python, capsys):
    code = f"""
        import sys
        from packmul.cli.main import main
        main(["inspect", {str(written / "ct-int4")!r}])
        assert "torch" not in sys.modules
    """
    lines = [" ".join(line.split()) for line in run_python(code).splitlines()]
    assert "Scheme: compressed-tensors, quantized weights: 6, tensors set aside: 6" in lines
    assert f"{WEIGHT} int4 5.8 kB [64, 160]" in lines
    assert main(["inspect", str(written / "awq"), "--json"]) == 0
    scheme = json.loads(capsys.readouterr().out)["scheme"]
    assert scheme == {"name": "awq", "weights": 7, "set_aside": []}


@pytest.mark.parametrize("case", [*FORMATS, "gptq-gpt2", "bnb-gpt2", "awq-experts", "fp8-experts"])
def test_convert_writes_what_it_would_for_the_float_twin(case, written, tmp_path):
    float_twin(written / case, tmp_path)
    files = []
    for name, folder in ("packed", written / case), ("twin", tmp_path / "twin"):
        packmul.convert(folder, tmp_path / f"{name}.gguf", "f32", progress=False)
        files.append(packmul.load(tmp_path / f"{name}.gguf"))
    torch.testing.assert_close(*map(dict, files), rtol=TOLERANCES.get(case, 0), atol=0)


def test_convert_and_compare_quantize_and_measure_a_checkpoint(written, tmp_path, capsys):
    source, output = str(written / "gptq-act-order"), str(tmp_path / "out.gguf")
    assert main(["convert", source, output, "--format", "q8_0"]) == 0
    assert "Quantizing tensors that already are" in capsys.readouterr().err
    assert main(["compare", source, output, "--max-error", "0.01"]) == 0
    assert main(["compare", source, output, "--max-error", "0.001"]) != 0
