"""Where a model's files come from: outages of the Hub, subfolders and revisions."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import llama_cpp_oracle as oracle
import packmul
from gguf_models import build, outputs, write_case

TEMPLATE = "{{ messages }}"
#: What each of `hub_client.py`'s steps gives, and the file that it must not do without.
STEPS = {
    "lora": (4.0, "adapter_config.json"),
    "model": (1.5, "generation_config.json"),
    "tokenizer": (TEMPLATE, "chat_template.jinja"),
    "load": (0.25, "config.json"),
    "scaled": ("fp8", "generation_config.json"),
    "convert": (TEMPLATE, ""),  # the list of files may be the first to fail
}


def write(folder, name, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    if tensors is None:
        (folder / name).write_text(json.dumps(settings))
    else:
        save_file(tensors, folder / name)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    files, scratch = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("scratch")
    factors = {"lora_A": torch.full((1, 32), 1 / 32), "lora_B": torch.ones(32, 1)}
    factors = {f"base_model.model.a.{key}.weight": it for key, it in factors.items()}
    write(files / "lora", "adapter_model.safetensors", factors)
    write(files / "mirror", "adapter_model.safetensors", factors)
    write(files / "lora", "adapter_config.json", peft_type="LORA", r=1, lora_alpha=4)

    tokenizer = oracle.byte_level_tokenizer(use_regex=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(files / "float")
    oracle.save_llama(files / "float")
    write(files / "float", "generation_config.json", repetition_penalty=1.5)

    codes = torch.ones(32, 32).to(torch.float8_e4m3fn)
    parts = {"a.weight": codes, "a.weight_scale_inv": torch.tensor(4.0)}
    write(files / "fp8", "model.safetensors", parts)
    scheme = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    write(files / "fp8", "config.json", quantization_config=scheme)

    (model := build("llama")).save_pretrained(files / "scaled")
    head = model.lm_head.weight.data.to(torch.float8_e4m3fn)
    parts = model.state_dict() | {"lm_head.weight": head, "lm_head.weight_scale": torch.ones(1)}
    write(files / "scaled", "model.safetensors", parts)

    (files / "Q8").mkdir()
    packmul.save({}, files / "m.gguf")
    write_case(files / "Q8/m.gguf", "llama")
    write_case(files / "m-Q8_0.gguf", "llama")
    command = [sys.executable, Path(__file__).with_name("hub_client.py"), files, scratch]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("step", STEPS)
def test_an_outage_is_not_an_absent_file(step, results):
    assert str(results[step]["outage"]).startswith("Error: ")
    assert STEPS[step][1] in results[step]["outage"]
    assert "503 Service Unavailable" in results[step]["outage"]


@pytest.mark.parametrize("step", STEPS)
def test_the_cache_serves_once_it_is_filled(step, results):
    for state in ("online", "all down", *(() if step == "convert" else ("offline",))):
        assert results[step][state] == STEPS[step][0], state


def test_a_mirrors_plain_404_is_an_absent_file(results):
    assert results["mirror"]["online"] == 1.0


def test_half_a_lora_in_the_cache_is_refused_offline(results):
    refusal = results["lora"]["offline after the outage"]
    assert re.search(r"'adapter_config\.json' of .* is not in the cache", refusal)


def test_a_repositorys_subfolder_is_obeyed(results):
    assert results["subfolder"]["online"] > 0
    assert results["subfolder"]["all down"] == results["subfolder"]["online"]
    assert results["tagged"]["online"] == results["named"]["online"]
    assert results["named"]["online"] == build("llama").config.num_hidden_layers


def test_a_repository_of_ggufs_needs_no_telling_name(results):
    layers, tokens = results["unnamed"]["online"]
    assert layers == build("llama").config.num_hidden_layers
    assert tokens > 256
    assert results["unnamed"]["all down"] == [layers, tokens]


@pytest.mark.parametrize("outer", ["gguf", "checkpoint"])
@pytest.mark.parametrize("inner", ["gguf", "checkpoint"])
def test_a_folders_subfolder_is_obeyed(outer, inner, tmp_path):
    (tmp_path / "inner").mkdir()
    for kind, case, folder in ((outer, "qwen2", tmp_path), (inner, "llama", tmp_path / "inner")):
        model = build(case)
        write_case(folder / "m.gguf", case) if kind == "gguf" else model.save_pretrained(folder)
    with packmul.precision("exact"):
        loaded = packmul.from_pretrained(tmp_path, subfolder="inner", progress=False)
        torch.testing.assert_close(outputs(loaded), outputs(model), rtol=1e-4, atol=1e-4)
    assert packmul.load(tmp_path, subfolder="inner").path.parent == tmp_path / "inner"
    if inner == "gguf":
        assert len(packmul.load_tokenizer(tmp_path, subfolder="inner")) > 256


@pytest.mark.parametrize("name", ["", "m.gguf", "checkpoint"])
@pytest.mark.parametrize(
    ("option", "cause"), [("subfolder", "other"), ("revision", "no revision 'other'")]
)
def test_a_place_that_is_not_there_is_refused(name, option, cause, tmp_path):
    write_case(tmp_path / "m.gguf", "llama")
    build("llama").save_pretrained(tmp_path / "checkpoint")
    for load in (packmul.load, packmul.from_pretrained, packmul.load_tokenizer):
        with pytest.raises(packmul.Error, match=cause):
            load(tmp_path / name, **{option: "other"})


def test_damaged_generation_settings_are_not_absent_ones(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7],}')
    with pytest.raises(packmul.Error, match=r"generation_config\.json: not valid JSON"):
        packmul.from_pretrained(tmp_path)
    model.generation_config.eos_token_id = [2, 7]
    loaded = packmul.from_pretrained(tmp_path, generation_config=model.generation_config)
    assert loaded.generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize("shards", [{}, {"max_shard_size": "100KB"}], ids=["whole", "sharded"])
def test_convert_and_load_read_the_weights_that_the_configuration_names(shards, tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    model.lm_head.weight.data += 1
    model.save_pretrained(tmp_path / "new", **shards)
    for path in (tmp_path / "new").glob("model*"):
        path.rename(tmp_path / path.name.replace("model.", "tuned."))
    config = json.loads((tmp_path / "config.json").read_text())
    write(
        tmp_path, "config.json", **config, transformers_weights=next(tmp_path.glob("tuned*")).name
    )
    packmul.convert(tmp_path, tmp_path / "m.gguf", "f32", keep_names=True, progress=False)
    expected = type(model).from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(expected, model.lm_head.weight)
    assert any(map(expected.equal, packmul.load(tmp_path / "m.gguf").values()))
    (tmp_path / "m.gguf").unlink()
    assert any(map(expected.equal, packmul.load(tmp_path).values()))
