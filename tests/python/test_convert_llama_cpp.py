"""Converted models in llama.cpp: their logits and their tokens."""

import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

import llama_cpp_oracle as oracle
import packmul
from accuracy import error
from llama_cpp_oracle import SIZES, TEXTS
from packmul.cli.run import DEFAULT_MODEL
from packmul.converter import source
from packmul.models.language.splitting import RULES

TOKENS = [(37 * position + 5) % 640 for position in range(40)]
GEMMA = SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
DECODERS = {
    "llama": ("llama", SIZES),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3_ROPE}),
    "linear": ("llama", SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", SIZES | {"head_dim": 32}),
    "qwen2": ("qwen2", SIZES | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 32}),
    "gemma": ("gemma", SIZES | {"head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "windows": ("gemma3_text", GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}),
    "gpt2": ("gpt2", {"vocab_size": 640, "n_embd": 64, "n_layer": 2, "n_head": 4}),
}


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(source, "SLAB_VALUES", 5000)


def convert(folder, format="f16", **options):
    return packmul.convert(folder, folder / "out.gguf", format, progress=False, **options)


def assert_runs_like(model, path, limit=3e-3):
    """llama.cpp keeps keys and values in float16."""
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    assert error(oracle.logits(path, TOKENS), expected) < limit


@pytest.mark.parametrize("name", DECODERS)
def test_logits_agree_with_transformers(tmp_path, name):
    kind, options = DECODERS[name]
    config = transformers.AutoConfig.for_model(kind, **options)
    model = oracle.save_model(tmp_path, config, max_shard_size="100KB")
    assert convert(tmp_path).layout == "llama.cpp"
    assert_runs_like(model, tmp_path / "out.gguf")


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_logits_agree_with_transformers(tmp_path, activation):
    sizes = {"vocab_size": 640, "d_model": 64, "d_kv": 8, "d_ff": 96, "num_heads": 4}
    config = transformers.T5Config(
        **sizes, num_layers=3, num_decoder_layers=2, feed_forward_proj=activation
    )
    model = oracle.save_model(tmp_path, config, transformers.AutoModelForSeq2SeqLM)
    assert "sqrt(64)" in convert(tmp_path).notes[0]
    inputs, outputs = TOKENS[:25], TOKENS[25:]
    expected = model(torch.tensor([inputs]), decoder_input_ids=torch.tensor([outputs])).logits[0]
    found = oracle.logits(tmp_path / "out.gguf", outputs, inputs)
    assert error(found / 8, expected.detach()) < 2e-2


def test_a_quantized_model_runs_in_llama_cpp_and_in_packmul(tmp_path, exact):
    model = oracle.save_llama(tmp_path, hidden_size=256, intermediate_size=320)
    convert(tmp_path, "Q5_K_M")
    assert_runs_like(model, tmp_path / "out.gguf", limit=0.15)
    assert_runs_like(packmul.from_pretrained(tmp_path / "out.gguf"), tmp_path / "out.gguf", 0.04)


def test_gemma3_loses_its_vision_tower(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=GEMMA, vision_config=vision | {"num_hidden_layers": 1}
    )
    model = oracle.save_model(tmp_path, config)
    assert "Left out" in convert(tmp_path).notes[0]
    assert_runs_like(model, tmp_path / "out.gguf")


@pytest.mark.parametrize(("factor", "has_head"), [(1, False), (2, True)])
def test_a_saved_copy_of_the_embedding_is_not_a_head(tmp_path, factor, has_head):
    tensors = oracle.save_llama(tmp_path, tie_word_embeddings=True).state_dict()
    tensors["lm_head.weight"] = factor * tensors["lm_head.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert ("output.weight" in [tensor.name for tensor in convert(tmp_path).tensors]) == has_head


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_act": "relu"}, "the activation relu"),
        ({"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_keeps_its_names(tmp_path, options, cause):
    model = oracle.save_llama(tmp_path, **options)
    report = convert(tmp_path)
    assert cause in report.notes[0]
    assert {tensor.name for tensor in report.tensors} == set(model.state_dict())


def test_a_checkpoint_that_contradicts_its_configuration(tmp_path):
    oracle.save_llama(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        ({"num_hidden_layers": 3}, "lacks tensor 'model.layers.2"),
        ({"num_hidden_layers": 10**3}, "more layers"),
        ({"num_hidden_layers": 10**6}, "at most 1,024"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' has the shape \[32, 64\].*\[64, 64\]"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(packmul.Error, match=message):
            convert(tmp_path)


def assert_tokenizes_like(encode, path, texts=TEXTS):
    with oracle.vocabulary(path) as vocabulary:
        for text in texts:
            assert oracle.tokenize(vocabulary, text) == encode(text), text


FIRST_NAMES = {rule: name for name, rule in reversed(RULES.items()) if rule.is_byte_level}


@pytest.mark.parametrize("rule", sorted(FIRST_NAMES.values()))
def test_each_pre_tokenizer_splits_as_llama_cpp_does(tmp_path, rule):
    patterns, ignore_merges = RULES[rule].patterns, RULES[rule].ignores_merges
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    tokenizer = oracle.byte_level_tokenizer(splits, ignore_merges=ignore_merges)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tmp_path)
    oracle.save_llama(tmp_path)
    convert(tmp_path)
    # GLM's rule is Llama 3's, but for the default that the file's own key replaces.
    written = packmul.load(tmp_path / "out.gguf").metadata["tokenizer.ggml.pre"]
    assert written == {"glm4": "llama-bpe"}.get(rule, rule)
    texts = [*TEXTS, "<s>a<think> b</s>", *oracle.CORPUS[:100]]
    assert_tokenizes_like(tokenizer.encode, tmp_path / "out.gguf", texts)


def test_an_unknown_pre_tokenizer_must_be_named(tmp_path):
    oracle.byte_level_tokenizer([pre_tokenizers.Punctuation()]).save_pretrained(tmp_path)
    oracle.save_llama(tmp_path)
    with pytest.raises(packmul.Error, match="--pre-tokenizer"):
        convert(tmp_path)
    convert(tmp_path, pre_tokenizer="falcon")
    assert packmul.load(tmp_path / "out.gguf").metadata["tokenizer.ggml.pre"] == "falcon"


def test_special_tokens_and_chat_templates(tmp_path):
    tokenizer = oracle.byte_level_tokenizer(use_regex=True)
    processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(tmp_path)
    oracle.save_llama(tmp_path)
    convert(tmp_path)
    with oracle.vocabulary(tmp_path / "out.gguf") as vocabulary:
        assert (vocabulary.token_bos(), vocabulary.token_eos()) == (0, 1)
        assert oracle.tokenize(vocabulary, "a") == [0, tokenizer.vocab["a"]]
        assert vocabulary.n_vocab() == SIZES["vocab_size"] > len(tokenizer)
        assert vocabulary.metadata()["tokenizer.chat_template"] == "{{ messages }}"
        assert vocabulary.metadata()["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_sentencepiece_bpe(tmp_path):
    processor = oracle.train_sentencepiece(
        tmp_path / "tokenizer.model",
        vocab_size=600,
        **oracle.LIKE_LLAMA,
    )
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    oracle.save_llama(tmp_path)
    convert(tmp_path)
    assert_tokenizes_like(lambda text: processor.encode(text, add_bos=True), tmp_path / "out.gguf")
    with oracle.vocabulary(tmp_path / "out.gguf") as vocabulary:
        assert vocabulary.detokenize(processor.encode(TEXTS[3])).decode().strip() == TEXTS[3]
    scores = packmul.load(tmp_path / "out.gguf").metadata["tokenizer.ggml.scores"]
    assert scores[:600] == processor.get_score(list(range(600)))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").unlink()
    convert(tmp_path)
    assert_tokenizes_like(tokenizer.encode, tmp_path / "out.gguf")


def test_sentencepiece_unigram(tmp_path):
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    processor = oracle.train_sentencepiece(tmp_path / "spiece.model", vocab_size=300, **special)
    config = transformers.T5Config(vocab_size=640, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    oracle.save_model(tmp_path, config, transformers.AutoModelForTextEncoding)
    assert convert(tmp_path).architecture == "t5encoder"
    texts = [*TEXTS, "\ufb01ne \uff21"]
    assert_tokenizes_like(lambda t: processor.encode(t, add_eos=True), tmp_path / "out.gguf", texts)


def test_a_published_model(tmp_path, monkeypatch):
    monkeypatch.undo()
    path = tmp_path / "out.gguf"
    packmul.convert(DEFAULT_MODEL, path, "q8_0", progress=False)
    reference = tokenizers.Tokenizer.from_pretrained(DEFAULT_MODEL)
    assert_tokenizes_like(lambda text: reference.encode(text).ids, path, [*TEXTS, "<|im_end|>  12"])
    prompt = reference.encode("The capital of France is").ids
    assert reference.decode([oracle.logits(path, prompt)[-1].argmax()]) == " Paris"
