"""A GGUF's key that changes the arithmetic is applied or refused, on every way to load it."""

import math
import sys

import gguf
import pytest
import torch

import packmul
from accuracy import error
from gguf_models import CASES, build, outputs, write, write_case

pytestmark = pytest.mark.usefixtures("exact")

HADAMARD = {
    "prism.hadamard.version": 1,
    "prism.hadamard.block_size": 32,
    "prism.hadamard.weight_names": ["blk.0.ffn_up.weight"],
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.gguf"


def with_keys(file, case, keys):
    return write_case(file, case, keys={f"{CASES[case][0]}.{k}": v for k, v in keys.items()})


def load(path, **options):
    return packmul.from_pretrained(path, progress=False, **options)


def assert_refused_for(case, file, message):
    model = build(case)
    before = outputs(model)
    with pytest.raises(packmul.Error, match=message):
        packmul.load_into(model, file, strict=False, progress=False)
    assert torch.equal(outputs(model), before)
    with pytest.raises(packmul.Error, match=message):
        load(file, config=model.config)


@pytest.mark.parametrize("case", CASES)
def test_a_file_fits_the_model_that_it_was_made_from(case, file):
    model = build(case)
    expected = outputs(model)
    packmul.load_into(model, write_case(file, case), progress=False)
    assert error(outputs(model), expected) < 2e-5


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("llama", "logit_scale", 0.5),
        ("llama", "embedding_scale", 12.0),
        ("llama", "residual_scale", 0.2),
        ("llama", "attention.clamp_kqv", 8.0),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "attention.causal", False),
        ("llama", "hidden_activation", "relu"),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "use_parallel_residual", False),
        ("llama", "a_key_of_next_year", 2),
        ("qwen2", "attention.sliding_window", 4),
        ("qwen2-yarn", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen2-yarn", "rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3", "rope.scaling.attn_factor", 1.2),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "expert_group_count", 2),
        ("qwen3moe", "expert_weights_scale", 2.5),
        ("mixtral", "expert_weights_norm", False),
        ("gemma2", "rope.freq_base_swa", 100.0),
        ("gemma3", "attn_logit_softcapping", 2.0),
        ("gemma3", "rope.global.freq_base", 1e5),
        ("gpt2", "attention.scale", 1.0),
    ],
)
def test_what_cannot_be_applied_is_refused(case, key, value, file):
    with_keys(file, case, {key: value})
    with pytest.raises(packmul.Error, match=rf"keys\.gguf.*\.{key}'"):
        load(file)
    assert_refused_for(case, file, key)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("llama", {"rope.freq_base": 10.0}),
        ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}),
        ("llama", {"attention.layer_norm_rms_epsilon": 0.1}),
        ("llama", {"attention.sliding_window": 4}),
        ("qwen2-yarn", {"rope.scaling.yarn_beta_slow": 0.1}),
        ("qwen2moe", {"expert_weights_norm": True}),
        ("mixtral", {"expert_used_count": 3}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("gemma2-caps", {"attn_logit_softcapping": 0.5}),
        ("gemma3", {"attention.sliding_window_pattern": 2}),
        ("gemma3", {"attention.scale": 0.5}),
        ("gemma3", {"rope.freq_base_swa": 100.0}),
        ("t5", {"logit_scale": 1.0}),
    ],
    ids=str,
)
def test_what_is_applied_is_refused_for_a_model_without_it(case, keys, file):
    assert error(outputs(load(with_keys(file, case, keys))), outputs(build(case))) > 1e-3
    assert_refused_for(case, file, "must be|rotary embedding")


def test_keys_that_change_nothing(file):
    keys = {"logit_scale": 1.0, "attention.scale": 0.25, "attention.clamp_kqv": 0.0}
    keys |= {"attention.sliding_window": 64, "hidden_activation": "silu", "pooling_type": 3}
    keys |= {"rope.scaling.type": "none", "expert_count": 0, "attention.rope_pattern": [True] * 2}
    assert error(outputs(load(with_keys(file, "qwen2", keys))), outputs(build("qwen2"))) < 2e-5


def test_the_callers_setting_wins(file):
    assert load(write_case(file, "llama"), rms_norm_eps=0.5).config.rms_norm_eps == 0.5


def test_a_factor_that_cancels_yarns(file):
    """As in DeepSeek-R1-0528-Qwen3."""
    keys = {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(2))}
    assert load(with_keys(file, "qwen2-yarn", keys)).model.rotary_emb.attention_scaling == 1


def test_reading_a_tensor_makes_no_python_objects_of_the_vocabulary(file):
    tokens = [str(number) for number in range(50_000)]
    packmul.save({"w": torch.ones(2, 32)}, file, metadata={"tokenizer.ggml.tokens": tokens})
    with packmul.load(file) as tensors:
        before = sys.getallocatedblocks()
        assert tensors["w"].sum() == 64
        assert sys.getallocatedblocks() - before < len(tokens) / 2
        assert tensors.metadata["tokenizer.ggml.tokens"] == tokens


def test_rotated_weights_are_refused_and_can_be_requantized(file):
    write_case(file, "llama", keys=HADAMARD)
    again = file.with_name("again.gguf")
    packmul.convert(file, again, "q4_0", progress=False)
    fields = gguf.GGUFReader(again).fields
    assert {key: fields[key].contents() for key in HADAMARD} == HADAMARD
    for path in (file, again):
        with pytest.raises(packmul.Error, match="Hadamard"):
            load(path)
        with packmul.load(path) as tensors, pytest.raises(packmul.Error, match="Hadamard"):
            tensors["blk.0.ffn_up.weight"]
    assert_refused_for("llama", file, "Hadamard")
    assert packmul.load_tokenizer(file).tokenize("ab") == ["▁ab"]


@pytest.mark.parametrize(
    ("case", "key", "limit"),
    [("llama", "attention.key_length", "65,536"), ("mixtral", "expert_count", "65,536")],
)
def test_a_huge_count_is_refused_before_anything_is_built(case, key, limit, file):
    with pytest.raises(packmul.Error, match=f"{key}' must be at most {limit}"):
        load(with_keys(file, case, {key: 2**30}))


def test_many_layers_of_tiny_tensors_are_refused(file):
    tensors = {f"blk.{layer}.attn_norm.weight": torch.ones(1) for layer in range(2000)}
    tensors["token_embd.weight"] = torch.ones(4, 32)
    with pytest.raises(packmul.Error, match="block_count' must be at most 1,024"):
        load(write(file, "llama", tensors, {"llama.block_count": 2000}))
