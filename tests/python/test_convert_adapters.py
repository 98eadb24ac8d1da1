"""A PEFT adapter as a LoRA GGUF. llama.cpp and add_lora must give PEFT's logits with it."""

import json
import shutil

import gguf
import peft
import pytest
import safetensors.torch
import torch
import transformers

import llama_cpp_oracle as oracle
import packmul
from accuracy import error
from hub_stand_in import serving
from llama_cpp_oracle import SIZES
from lora_models import TARGETS, randomize
from packmul.cli.main import main

pytestmark = pytest.mark.usefixtures("exact")

TOKENS = [(37 * position + 5) % 640 for position in range(24)]
LAYERS = TARGETS["llama"]
GPT2 = {"vocab_size": 640, "n_embd": 64, "n_layer": 2, "n_head": 4}
GEMMA = SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32}
PATTERNS = {"rank_pattern": {"k_proj": 2, "up_proj": 1}, "alpha_pattern": {"1.mlp.down_proj": 30}}
CASES = {
    "llama": ("llama", SIZES, {"target_modules": LAYERS}),
    "rslora": ("llama", SIZES, {"use_rslora": True}),
    "patterns": ("llama", SIZES, {"target_modules": LAYERS, **PATTERNS}),
    "embedding and head": ("llama", SIZES, {"target_modules": ["embed_tokens", "lm_head"]}),
    "wide heads": ("mistral", SIZES | {"head_dim": 32}, {"target_modules": LAYERS}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 32}, {"target_modules": LAYERS}),
    "gemma3": ("gemma3_text", GEMMA, {"target_modules": LAYERS}),
    "gpt2": ("gpt2", GPT2, {"target_modules": TARGETS["gpt2"], "fan_in_fan_out": True}),
}


def convert(source, output, *format, **options):
    return packmul.convert(source, output, *format, progress=False, **options)


def saved(folder, config=None, model_class=transformers.AutoModelForCausalLM, **options):
    """PEFT's model. The folder then holds base/, base.gguf and lora/."""
    config = config or transformers.LlamaConfig(**SIZES)
    model = oracle.save_model(folder / "base", config, model_class)
    model.name_or_path = str(folder / "base")
    convert(folder / "base", folder / "base.gguf", "f32")
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
    model = randomize(peft.get_peft_model(model, settings)).eval()
    model.save_pretrained(folder / "lora")
    return model


def logits(model):
    return model(torch.tensor([TOKENS])).logits[0].detach()


def assert_acts_like(model, folder, limit=3e-3):
    expected, base, adapter = logits(model), folder / "base.gguf", folder / "lora.gguf"
    assert error(oracle.logits(base, TOKENS, adapter=adapter), expected) < limit
    loaded = packmul.from_pretrained(base, progress=False)
    assert error(logits(loaded), expected) > 10 * limit
    packmul.add_lora(loaded, adapter)
    assert error(logits(loaded), expected) < limit


def change_settings(folder, **fields):
    path = folder / "lora" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("case", CASES)
def test_both_readers_give_pefts_logits(case, tmp_path):
    kind, sizes, options = CASES[case]
    model = saved(tmp_path, transformers.AutoConfig.for_model(kind, **sizes), **options)
    report = convert(tmp_path / "lora", tmp_path / "lora.gguf")
    assert ({tensor.format for tensor in report.tensors}, report.layout) == ({"f32"}, "llama.cpp")
    assert_acts_like(model, tmp_path)
    assert gguf.GGUFReader(tmp_path / "lora.gguf").fields["adapter.lora.alpha"].contents() == 6


def test_t5(tmp_path):
    config = transformers.T5Config(vocab_size=640, d_model=64, d_kv=8, d_ff=96, num_layers=2)
    targets = ["q", "k", "v", "o", "wi", "wo"]
    model = saved(tmp_path, config, transformers.AutoModelForSeq2SeqLM, target_modules=targets)
    convert(tmp_path / "lora", adapter := tmp_path / "lora.gguf")
    inputs, outputs = TOKENS[:14], TOKENS[14:]
    expected = model(torch.tensor([inputs]), decoder_input_ids=torch.tensor([outputs])).logits[0]
    found = oracle.logits(tmp_path / "base.gguf", outputs, inputs, adapter)
    assert error(found / 8, expected.detach()) < 2e-2


def test_gemma3s_vision_tower_is_left_out(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=GEMMA, vision_config=vision | {"num_hidden_layers": 1}
    )
    model = saved(tmp_path, config, target_modules=["q_proj", "v_proj"])
    assert "Left out 2 layers" in convert(tmp_path / "lora", tmp_path / "lora.gguf").notes[0]
    assert_acts_like(model, tmp_path)


@pytest.mark.parametrize(
    ("format", "written"), [("bf16", "bf16"), ("q8_0", "q8_0"), ("q4_k_m", "f16")]
)
def test_factors_get_8_bits_or_more(format, written, tmp_path):
    model = saved(tmp_path, r=32, lora_alpha=32)
    report = convert(tmp_path / "lora", tmp_path / "lora.gguf", format)
    assert {tensor.format for tensor in report.tensors} == {written}
    assert_acts_like(model, tmp_path, limit=0.025)
    again = convert(tmp_path / "lora.gguf", tmp_path / "again.gguf", "q4_0")
    assert {tensor.format for tensor in again.tensors} == {"f16"}


@pytest.mark.parametrize("base", ["base", "base.gguf"])
def test_a_base_that_has_moved_is_named(base, tmp_path, capsys):
    model = saved(tmp_path)
    change_settings(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    command = ["convert", str(tmp_path / "lora"), str(tmp_path / "lora.gguf"), "--quiet"]
    assert main(command) == 1
    assert "with --base" in capsys.readouterr().err
    assert main([*command, "--base", str(tmp_path / base)]) == 0
    assert_acts_like(model, tmp_path)


@pytest.mark.parametrize(("base", "file"), [("base", "base/config.json"), ("base.gguf",) * 2])
def test_the_base_is_not_overwritten(base, file, tmp_path):
    saved(tmp_path)
    change_settings(tmp_path, base_model_name_or_path=str(tmp_path / base))
    before = (tmp_path / file).read_bytes()
    for given in (None, tmp_path / base):
        with pytest.raises(packmul.Error, match="would overwrite"):
            convert(tmp_path / "lora", tmp_path / file, base=given)
    assert (tmp_path / file).read_bytes() == before


def test_a_pickle_and_an_adapter_beside_its_model(tmp_path):
    model = saved(tmp_path)
    model.save_pretrained(tmp_path / "pickle", safe_serialization=False)
    convert(tmp_path / "pickle", tmp_path / "lora.gguf")
    assert_acts_like(model, tmp_path)

    shutil.copytree(tmp_path / "lora", tmp_path / "base", dirs_exist_ok=True)
    with pytest.raises(packmul.Error, match="holds a model and an adapter"):
        convert(tmp_path / "base", tmp_path / "m.gguf", "f16")
    convert(tmp_path / "base", tmp_path / "lora.gguf", filename="adapter_model.safetensors")
    assert_acts_like(model, tmp_path)


def test_from_the_hub(tmp_path, run_python):
    model = saved(tmp_path, lora_alpha=20)
    files = {path.name: path.read_bytes() for path in (tmp_path / "lora").iterdir()}
    code = f"""
        import packmul
        for name, file in (("lora", None), ("named", "adapter_model.safetensors")):
            output = {str(tmp_path)!r} + f"/{{name}}.gguf"
            packmul.convert("org/model", output, filename=file, revision="v1")
    """
    with serving(files, tmp_path) as variables:
        run_python(code, **variables)
    assert_acts_like(model, tmp_path)
    assert (tmp_path / "named.gguf").read_bytes() == (tmp_path / "lora.gguf").read_bytes()


@pytest.mark.filterwarnings("ignore:Model (has|with) .tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "sizes", "options", "cause"),
    [
        ("llama", SIZES, {"use_dora": True}, "use_dora"),
        ("llama", SIZES, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", SIZES, {"modules_to_save": ["norm"], "task_type": "CAUSAL_LM"}, "whole weights"),
        ("llama", SIZES, {"trainable_token_indices": [1]}, "trainable_token_indices"),
        ("llama", SIZES, {"init_lora_weights": "pissa"}, "changed base weights"),
        ("gpt2", GPT2, {"bias": "all", "fan_in_fan_out": True}, "biases"),
        ("gpt2", GPT2, {"target_modules": ["wpe"]}, "adapts no such layer"),
        ("gemma3_text", GEMMA, {"target_modules": ["embed_tokens"]}, "tied embedding or head"),
        ("gemma3_text", GEMMA, {"target_modules": ["lm_head"]}, "tied embedding or head"),
        ("phi", SIZES, {}, "no llama.cpp layout for phi"),
    ],
)
def test_what_the_file_cannot_express_is_refused(kind, sizes, options, cause, tmp_path):
    saved(tmp_path, transformers.AutoConfig.for_model(kind, **sizes), **options)
    with pytest.raises(packmul.Error, match=f"cannot convert the adapter .*{cause}"):
        convert(tmp_path / "lora", tmp_path / "lora.gguf")
    assert not (tmp_path / "lora.gguf").exists()


def test_bad_input(tmp_path):
    saved(tmp_path)
    lora, output = tmp_path / "lora", tmp_path / "lora.gguf"
    transformers.LlamaConfig(**SIZES | {"hidden_size": 32}).save_pretrained(tmp_path / "other")
    with pytest.raises(packmul.Error, match="the shapes are another model's"):
        convert(lora, output, base=tmp_path / "other")
    with pytest.raises(packmul.Error, match="is no adapter"):
        convert(tmp_path / "base", output, base=tmp_path / "other")
    with pytest.raises(packmul.Error, match="architecture and tokenizer are its base's"):
        convert(lora, output, architecture="llama")
    change_settings(tmp_path, base_model_name_or_path=None)
    with pytest.raises(packmul.Error, match="has no base model"):
        convert(lora, output)

    factors = safetensors.torch.load_file(lora / "adapter_model.safetensors")
    safetensors.torch.save_file(factors, lone := tmp_path / "style.safetensors")
    with pytest.raises(packmul.Error, match="needs PEFT's folder"):
        convert(lone, output)
    assert not output.exists()
