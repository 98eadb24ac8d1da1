"""`convert` on a model in memory gives the file that its folder gives."""

import gguf
import pytest
import torch
import transformers

import llama_cpp_oracle as oracle
import packmul


@pytest.fixture
def folder(tmp_path):
    oracle.byte_level_tokenizer(use_regex=True).save_pretrained(tmp_path / "tiny")
    oracle.save_llama(tmp_path / "tiny")
    return tmp_path / "tiny"


def converted(source, path, format="q8_0", **options):
    packmul.convert(source, path, format, progress=False, **options)
    return path.read_bytes()


def test_a_float_model_brings_its_tokenizer_and_leaves_nothing_behind(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert converted(model, tmp_path / "a.gguf") == converted(folder, tmp_path / "b.gguf")
    assert sorted(it.name for it in tmp_path.iterdir()) == ["a.gguf", "b.gguf", "tiny"]


def test_llama_cpp_runs_a_packed_model_with_its_changes(folder, tmp_path, exact):
    model = packmul.from_pretrained(folder, "q8_0", progress=False)
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.add_adapter("style", torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2) / 9)
    converted(model, tmp_path / "a.gguf", "f32")
    tokens = list(range(3, 20))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    assert (oracle.logits(tmp_path / "a.gguf", tokens) - expected).norm() < 3e-3 * expected.norm()


def test_the_tokenizer_is_given_left_out_or_asked_for(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, path = packmul.load_tokenizer(folder), tmp_path / "a.gguf"
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(packmul.Error, match="Give tokenizer="):
        converted(model, path)
    for given, kind in (tokenizer, "gpt2"), (False, "none"):
        converted(model, path, tokenizer=given)
        assert packmul.load(path).metadata["tokenizer.ggml.model"] == kind
    with pytest.raises(packmul.Error, match="for a model in memory"):
        converted(folder, path, tokenizer=tokenizer)


def test_a_models_own_folder_is_left_as_it_is(folder, monkeypatch):
    (folder / "work").mkdir()
    monkeypatch.chdir(folder / "work")
    before = {it: it.read_bytes() for it in folder.glob("*.*")}
    model = packmul.from_pretrained("..", "q4_0", progress=False)
    converted(torch.compile(model), folder / "out.gguf")
    with pytest.raises(packmul.Error, match="would overwrite"):
        converted(model, folder / "config.json")
    assert {it: it.read_bytes() for it in folder.glob("*.*") if it.suffix != ".gguf"} == before
    metadata = packmul.load(folder / "out.gguf").metadata
    assert (metadata["general.name"], metadata["tokenizer.ggml.model"]) == ("tiny", "gpt2")


def test_the_tokenizer_of_one_among_several_models_is_not_guessed(folder, tmp_path):
    oracle.save_llama(folder / "second")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, subfolder="second")
    for tokenizer, cause in (None, "any of the folders"), ("second", "takes a transformers"):
        with pytest.raises(packmul.Error, match=cause):
            converted(model, tmp_path / "a.gguf", tokenizer=tokenizer)


def test_any_module_keeps_its_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 8))
    converted(model, tmp_path / "a.gguf", "f32")
    torch.testing.assert_close(dict(packmul.load(tmp_path / "a.gguf")), model.state_dict())


@pytest.mark.parametrize("has_eos", [True, False])
def test_a_ggufs_model_gives_its_tokenizer_back(has_eos, tmp_path):
    oracle.byte_level_tokenizer(use_regex=True).save_pretrained(tmp_path / "tiny")
    oracle.save_llama(tmp_path / "tiny", eos_token_id=1)
    converted(tmp_path / "tiny", first := tmp_path / "a.gguf")
    with packmul.load(first) as file:
        kept = {
            key: it for key, it in file.metadata.items() if has_eos or "eos_token_id" not in key
        }
        packmul.save(file, first, kept)
    converted(packmul.from_pretrained(first, progress=False), second := tmp_path / "b.gguf")
    before, after = (
        {key: it.contents() for key, it in gguf.GGUFReader(path).fields.items() if "token" in key}
        for path in (first, second)
    )
    assert gguf.TokenType.UNUSED in before["tokenizer.ggml.token_type"]
    assert after == before


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_transposed_weights_keep_their_blocks(kind, tmp_path):
    """GPTQ's codes and scales are not those that quantizing their values again would give."""
    sizes = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 256}
    more = experts | {"num_key_value_heads": 4} if kind == "gpt_oss" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, **more)
    model, again = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    tokens = torch.arange(64)[None]
    packmul.quantize_model(model, "q4_k", calibration=tokens, method="gptq", progress=False)
    converted(model, tmp_path / "a.gguf", "q4_k")
    packmul.load_into(again, tmp_path / "a.gguf", progress=False)
    for name, weight in model.named_parameters():
        assert torch.equal(again.get_parameter(name).dequantize(), weight.dequantize()), name
