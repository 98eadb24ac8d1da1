"""`packmul convert` on safetensors and GGUF files: what it writes, reports and refuses."""

import json

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import packmul
from packmul import Error
from packmul.cli.main import main
from packmul.converter import source
from packmul.models import plan
from packmul.recipe.mixtures import writable_formats


@pytest.fixture(autouse=True)
def _small_slabs_in_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(source, "SLAB_VALUES", 3000)
    monkeypatch.chdir(tmp_path)


def convert(tensors, format="q4_k", **options):
    save_file(tensors, "in.safetensors")
    return packmul.convert("in.safetensors", "out.gguf", format, progress=False, **options)


def formats_in(path="out.gguf"):
    return {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}


def values_in(path="out.gguf"):
    """As the gguf package decodes them."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


@pytest.mark.parametrize("name", writable_formats())
def test_slabs_give_what_the_whole_tensor_would(name):
    weight = torch.randn(3, 19, 512, dtype=torch.bfloat16)
    convert({"w": weight}, name.upper(), pure=True)
    written = packmul.load("out.gguf")
    assert written.info("w").format == name
    assert torch.equal(written["w"].float(), packmul.quantize(weight.float(), name).dequantize())


def test_the_report_names_every_fallback_and_all_that_is_left(capsys):
    tensors = {
        "fits.weight": torch.randn(8, 256),
        "fits.bias": torch.randn(8),
        "layers.0.weight": torch.randn(8, 96),
        "layers.1.weight": torch.randn(8, 96),
        "odd\x1b[2J.weight": torch.randn(8, 50).half(),
        "conv.weight": torch.randn(8, 4, 3, 3),
        "pos_embed": torch.randn(1, 9, 256),
    }
    save_file(tensors, "модель 1.safetensors")
    command = ["convert", "модель 1.safetensors", "出 力.gguf", "--format", "q4_k", "--pure"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "q5_0: rows of 96 do not fit q4_k's blocks of 256 (1.1 kB):\n  layers.{0-1}" in text
    assert all(name in text for name in ("odd\\x1b[2J.weight", "conv.weight", "pos_embed"))

    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {t["name"]: t["format"] for t in report["tensors"]} == formats_in("出 力.gguf")
    assert [t["format"] for t in report["fallbacks"]] == ["q5_0", "q5_0", "f16"]
    assert len(report["left_in_float"]) == 4
    assert report["bytes_after"] == sum(t.n_bytes for t in gguf.GGUFReader("出 力.gguf").tensors)


def test_reports_and_errors_escape_names():
    tensors = {"a\x1b[2J": torch.ones(4, 100)}
    assert r"  a\x1b[2J" in str(convert(tensors))
    with pytest.raises(Error, match=r"the nearest are a\\x1b\[2J"):
        convert(tensors, layer_formats={"b": "q8_0"})


def test_what_is_not_quantized_keeps_its_values():
    tensors = {
        "steps": torch.tensor(2**40),
        "mask": torch.rand(4, 32) > 0.5,
        "table": torch.arange(256, dtype=torch.uint8).view(4, 64),
        "double": torch.randn(5, dtype=torch.float64),
        "bias": torch.randn(5).to(torch.float8_e4m3fn),
        "video": torch.randn(2, 3, 1, 2, 2).bfloat16(),
        "empty": torch.zeros(0, 32),
    }
    convert(tensors)
    written = packmul.load("out.gguf")
    for name, tensor in tensors.items():
        assert torch.equal(written[name].double(), torch.atleast_1d(tensor).double()), name


def test_mixtures_overrides_and_pure():
    names = ("lm_head", "embed_tokens", "0.v_proj", "0.q_proj", "0.down_proj")

    def chosen(format, **options):
        convert({f"{name}.weight": torch.randn(4, 256) for name in names}, format, **options)
        return [formats_in()[f"{name}.weight"] for name in names]

    assert chosen("q4_k", pure=True) == chosen("q4_k_m", pure=True) == ["q4_k"] * 5
    assert chosen("q4_k") == chosen("Q4_K_M") == ["q6_k", "q4_k", "q6_k", "q4_k", "q6_k"]
    overrides = {"v_proj": "F16", "0.*": "q8_0"}
    assert chosen("q4_k", layer_formats=overrides) == ["q6_k", "q4_k", "f16", "q8_0", "q8_0"]
    assert chosen("q4_k", layer_formats={"0.*": None}) == ["q6_k", "q4_k", "f32", "f32", "f32"]
    with pytest.raises(Error, match=r"'v_prog' matches no matrix.*v_proj"):
        chosen("q4_k", layer_formats={"v_prog": "q8_0"})


@pytest.mark.parametrize("pattern", ["output", "lm_head", "output.weight"])
def test_a_tied_head_answers_to_a_heads_names(pattern):
    tensors = {f"{name}.weight": torch.randn(4, 256) for name in ("embed_tokens", "0.q_proj")}
    convert(tensors, layer_formats={pattern: "q8_0"})
    assert formats_in() == {"embed_tokens.weight": "q8_0", "0.q_proj.weight": "q4_k"}


def test_a_unet_follows_comfyui():
    prefix = "model.diffusion_model."
    tensors = {
        f"{prefix}input_blocks.3.0.op.weight": torch.randn(32, 24, 3, 3),
        f"{prefix}middle_block.to_q.weight": torch.randn(64, 320),
        f"{prefix}middle_block.small.weight": torch.randn(4, 256),
        f"{prefix}time_embed.0.weight": torch.randn(8, 256),
        "first_stage_model.weight": torch.randn(8, 256),
    }
    convert(tensors, "q6_k", pure=True)
    assert [formats_in()[name] for name in tensors] == ["q6_k", "q6_k", "f32", "f32", "f32"]
    packmul.convert("out.gguf", "again.gguf", "q5_k", pure=True, progress=False)
    for path in ("out.gguf", "again.gguf"):
        fields, values = gguf.GGUFReader(path).fields, values_in(path)
        assert fields["general.architecture"].contents() == "sd1"
        for name, weight in list(tensors.items())[:2]:
            assert fields[f"comfy.gguf.orig_shape.{name}"].contents() == list(weight.shape)
            assert values[name].shape[1] == 256
            assert (values[name].view(weight.shape) - weight).norm() < 0.05 * weight.norm()


def test_a_diffusers_pipeline_part_loads_into_its_model(tmp_path):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=32, **sizes
    )
    model.save_pretrained("pipeline/transformer", max_shard_size="200KB")
    (tmp_path / "pipeline/model_index.json").write_text("{}")
    with pytest.raises(Error, match="--file transformer"):
        packmul.convert("pipeline", "out.gguf")
    report = packmul.convert("pipeline", "out.gguf", filename="transformer")
    assert report.architecture == "flux-diffusers"
    expected = values_in()
    packmul.load_into(model, "out.gguf")
    assert model.transformer_blocks[0].attn.to_q.weight.format == "q8_0"
    assert all(torch.equal(value, expected[name]) for name, value in model.state_dict().items())


def test_an_architecture_without_a_layout_loads_into_its_model(capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.OlmoConfig(vocab_size=64, eos_token_id=2, num_hidden_layers=1, **sizes)
    model = transformers.OlmoForCausalLM(config)
    model.save_pretrained("model")
    assert main(["convert", "model", "out.gguf", "--format", "q8_0"]) == 0
    assert "will not run in llama.cpp" in capsys.readouterr().err
    tokens = torch.arange(10)[None]
    expected = model(tokens).logits
    packmul.load_into(model, "out.gguf")
    assert model.lm_head.weight.format == "q8_0"
    assert (model(tokens).logits - expected).norm() < 0.03 * expected.norm()


def test_an_old_checkpoint_loses_its_attention_masks(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2))
    model.config.save_pretrained(tmp_path)
    tensors = model.transformer.state_dict(prefix="transformer.")
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    save_file(tensors | mask, "model.safetensors")
    packmul.convert(tmp_path, "out.gguf", "q8_0", keep_names=True)
    assert set(packmul.load("out.gguf")) == set(tensors)
    packmul.load_into(model, "out.gguf")


def test_a_gguf_is_requantized_in_place_with_its_metadata():
    kept = packmul.quantize(torch.randn(40, 256), "q5_k")
    tensors = {"a": packmul.quantize(torch.randn(40, 256), "q8_0"), "b": kept}
    metadata = {"general.file_type": 7, "general.alignment": 64, "own": np.array([1], np.uint16)}
    packmul.save(tensors, "m.gguf", metadata)
    report = packmul.convert("m.gguf", "m.gguf", "q5_k", pure=True)
    assert "1 q8_0" in report.notes[0]
    written, fields = packmul.load("m.gguf"), gguf.GGUFReader("m.gguf").fields
    assert torch.equal(written["b"].to_blocks(), kept.to_blocks())
    assert torch.equal(written["a"].to_blocks(), packmul.quantize(tensors["a"], "q5_k").to_blocks())
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q5_K_S
    assert fields["general.alignment"].contents() == 64
    assert fields["own"].types[1] == gguf.GGUFValueType.UINT16


def test_a_split_gguf_becomes_one_file():
    tensors = {name: torch.randn(8, 32) for name in "abc"}
    first, *_ = packmul.save(tensors, "m.gguf", split_bytes=1024)
    packmul.convert(first.parent, "out.gguf", "q8_0", pure=True)
    assert formats_in() == dict.fromkeys("abc", "q8_0")
    assert "split.count" not in gguf.GGUFReader("out.gguf").fields


@pytest.mark.parametrize("factors", [[0.5], [0.5, 2.0, 4.0]])
def test_a_scale_is_applied_or_kept(factors):
    weight, scale = packmul.quantize(torch.randn(3, 20, 256), "q4_0"), torch.tensor(factors)
    packmul.save({"x.weight": weight, "x.scale": scale}, "m.gguf")
    packmul.convert("m.gguf", "out.gguf", "q4_0")
    assert torch.equal(values_in()["x.scale"], scale)
    packmul.convert("m.gguf", "out.gguf", "f16")
    assert list(values_in()) == ["x.weight"]
    assert torch.equal(values_in()["x.weight"].half(), (weight * scale.view(-1, 1, 1)).half())


@pytest.mark.parametrize(
    "parts",
    [
        {"qweight": torch.int32, "scales": torch.float16},
        {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32},
        {"weight": torch.float8_e4m3fn, "scale_weight": torch.float32},
        {"weight": torch.float8_e4m3fn, "scale": torch.float32},
        {"weight": torch.int8},
        {"weight": torch.bfloat16, "weight.absmax": torch.float32},
        {"down_proj_blocks": torch.uint8},
    ],
    ids="+".join,
)
def test_codes_that_cannot_be_decoded_are_refused(parts):
    with pytest.raises(Error, match=r"in\.safetensors: .*tensor 'fc\."):
        convert({f"fc.{name}": torch.ones(4, 32).to(dtype) for name, dtype in parts.items()})


def test_an_unknown_scheme_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    with pytest.raises(Error, match="hqq"):
        packmul.convert(tmp_path, "out.gguf")


def safetensors_bytes(**entries):
    usual = {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]}
    header = json.dumps({name: usual | entry for name, entry in entries.items()}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(32)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (safetensors_bytes(w={})[:20], "cut off in its header"),
        (safetensors_bytes(w={})[:-1], "'w' is cut off"),
        (safetensors_bytes(w={}).replace(b"}}", b"}]"), "not valid JSON"),
        (safetensors_bytes(w={"shape": [2**40, 2**40]}), "'w' takes 32 bytes"),
        (safetensors_bytes(w={"shape": [-2, -4]}), "'w' has a size or offset that is negative"),
        (safetensors_bytes(w={"data_offsets": None}), "'w' lacks"),
        (safetensors_bytes(w={"dtype": "C64", "shape": [4]}), "'w' has the type C64"),
        (safetensors_bytes(v={}, w={}), "'w' overlaps tensor 'v'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, contents, message):
    (tmp_path / "bad.safetensors").write_bytes(contents)
    with pytest.raises(Error, match=f"bad.safetensors: .*{message}"):
        packmul.convert("bad.safetensors", "out.gguf")


@pytest.mark.parametrize(
    ("shard", "message"), [("b.safetensors", "b.safetensors is missing"), ("../b", "same folder")]
)
def test_a_shard_that_is_not_there(tmp_path, shard, message):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(Error, match=message):
        packmul.convert(tmp_path, "out.gguf")


def test_one_shard_is_not_the_model():
    save_file({"w": torch.ones(4, 32)}, "model-00001-of-00002.safetensors")
    with pytest.raises(Error, match="one shard"):
        packmul.convert("model-00001-of-00002.safetensors", "out.gguf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.gguf", "out.gguf", "--format", "q9"], "no format 'q9'"),
        (["absent.gguf", "out.gguf", "--layer-format", "w=int8"], "GGUF has no type"),
        (["absent.gguf", "nowhere/out.gguf"], "nowhere does not exist"),
        (["absent.gguf", "out.gguf"], "'absent.gguf' does not exist"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(capsys, arguments, message):
    assert main(["convert", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("format", "value"), [("q4_k", torch.nan), ("f16", 1e6)])
def test_a_failure_leaves_the_old_file(tmp_path, format, value):
    (tmp_path / "out.gguf").write_bytes(b"old")
    tensors = {"a": torch.randn(40, 256), "b": torch.randn(40, 256)}
    tensors["b"][30, 7] = value
    with pytest.raises(Error, match=r"in\.safetensors: tensor 'b'"):
        convert(tensors, format, pure=True)
    assert (tmp_path / "out.gguf").read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


def test_ctrl_c_leaves_the_old_file(tmp_path, monkeypatch):
    packmul.save({"a": torch.randn(8, 32), "b": torch.randn(8, 256)}, "m.gguf")
    old = (tmp_path / "m.gguf").read_bytes()

    def interrupt_the_second(values, format, **options):
        if format == "q4_k":
            raise KeyboardInterrupt
        return packmul.quantize(values, format)

    monkeypatch.setattr(plan, "quantize", interrupt_the_second)
    assert main(["convert", "m.gguf", "m.gguf", "--pure"]) == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_memory_does_not_grow_with_the_model(tmp_path, run_python):
    size = 1 << 29
    with (tmp_path / "in.safetensors").open("wb") as file:
        file.write(safetensors_bytes(w={"shape": [size // 16384, 4096], "data_offsets": [0, size]}))
        file.truncate(file.tell() - 32 + size)
    growth = run_python(r"""
        import re
        from packmul import convert

        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])

        before = peak()
        convert("in.safetensors", "out.gguf", "q8_0")
        convert("out.gguf", "out.gguf", "q4_0")
        print(peak() - before)
    """)
    # The one tensor takes 537 MB, and 143 MB in q8_0.
    assert int(growth) < 100_000
