"""`convert` keeps what a folder says of its model's use, and drops no setting or tensor."""

import json

import gguf
import pytest
import safetensors.torch
import sentence_transformers
import tokenizers
import torch
import transformers

import llama_cpp_oracle as oracle
import packmul
from accuracy import error
from llama_cpp_oracle import SIZES

pytestmark = pytest.mark.usefixtures("exact")

TOKENS = torch.tensor([[(37 * position + 5) % 640 for position in range(24)]])
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}


def convert(folder):
    return packmul.convert(folder, folder / "out.gguf", "f16", progress=False)


def converted(folder):
    assert convert(folder).layout == "llama.cpp"
    return packmul.from_pretrained(folder / "out.gguf", progress=False)


def stored(folder):
    return {key: it.contents() for key, it in gguf.GGUFReader(folder / "out.gguf").fields.items()}


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer ends a text with 1, and has <|im_end|> as 600."""
    tokenizer = oracle.byte_level_tokenizer(use_regex=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    tokenizer.save_pretrained(tmp_path)
    oracle.save_llama(tmp_path, eos_token_id=1)
    return tmp_path


@pytest.mark.parametrize("stops", [[1, 600, 7, 9], [7], [2.0, 7.0], [1, 5, 6, 7, 8]])
def test_every_stop_token_is_kept(folder, stops):
    change(folder / "generation_config.json", eos_token_id=stops)
    assert set(converted(folder).generation_config.eos_token_id) == {1, 600, *stops}
    with oracle.vocabulary(folder / "out.gguf") as peer:
        lost = set(stops) - oracle.stop_tokens(peer)
    assert lost == ({7, 8} if len(stops) == 5 else set())
    assert any("[7, 8]" in note for note in convert(folder).notes) == bool(lost)


@pytest.mark.parametrize("stop", ["7", 7.5, float("inf")])
def test_a_stop_token_that_is_no_id_is_refused(folder, stop):
    change(folder / "generation_config.json", eos_token_id=[1, stop])
    with pytest.raises(packmul.Error, match="must be an id"):
        convert(folder)


def test_stop_tokens_without_a_tokenizer_or_generation_config(tmp_path):
    oracle.save_llama(tmp_path, eos_token_id=[4, 5])
    (tmp_path / "generation_config.json").unlink()
    assert converted(tmp_path).generation_config.eos_token_id == [4, 5]


def test_sampling_defaults_are_kept(folder):
    change(folder / "generation_config.json", do_sample=True, suppress_tokens=[3], **SAMPLING)
    model = converted(folder)
    model.save_pretrained(folder / "saved")
    generation = transformers.GenerationConfig.from_pretrained(folder / "saved")
    assert {name: getattr(generation, name) for name in SAMPLING} == SAMPLING
    assert (generation.do_sample, generation.suppress_tokens) == (True, [3])
    names = ("TEMP", "TOP_K", "TOP_P", "MIN_P", "PENALTY_REPEAT")
    values = [stored(folder)[getattr(gguf.Keys.General, f"SAMPLING_{name}")] for name in names]
    assert values == pytest.approx(list(SAMPLING.values()))


@pytest.mark.parametrize(
    ("settings", "samples"),
    [({}, False), ({"do_sample": True}, True), ({"do_sample": False, "top_k": 5}, False)],
)
def test_a_greedy_model_stays_greedy(folder, settings, samples):
    change(folder / "generation_config.json", **settings)
    assert bool(converted(folder).generation_config.do_sample) == samples


def test_a_bad_sampling_default_is_named(folder):
    change(folder / "generation_config.json", top_k="many")
    with pytest.raises(packmul.Error, match=r"generation_config\.json: top_k must be a number"):
        convert(folder)


def test_a_start_token_that_only_the_tokenizers_settings_ask_for(folder):
    change(folder / "tokenizer_config.json", add_bos_token=True)
    convert(folder)
    assert packmul.load_tokenizer(folder / "out.gguf").encode("") == [0]


def test_composing_accents_is_kept(folder):
    change(folder / "tokenizer.json", normalizer={"type": "NFC"})
    convert(folder)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = packmul.load_tokenizer(folder / "out.gguf")
    assert tokenizer.encode("cafe\u0301") == original.encode("café").ids


def save_embedder(folder, mode, *more):
    modules = sentence_transformers.sentence_transformer.modules
    change(folder / "tokenizer_config.json", pad_token="</s>")
    parts = [modules.Transformer(str(folder)), modules.Pooling(64, pooling_mode=mode), *more]
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    model.save(str(folder / "embedder"), create_model_card=False)
    return model, folder / "embedder"


@pytest.mark.parametrize("mode", ["mean", "lasttoken", "cls"])
def test_llama_cpp_pools_as_sentence_transformers_does(folder, mode):
    model, saved = save_embedder(folder, mode)
    assert convert(saved).layout == "llama.cpp"
    expected = model.encode(oracle.TEXTS[0], convert_to_tensor=True)
    assert error(oracle.embedding(saved / "out.gguf", oracle.TEXTS[0]), expected) < 3e-3


def test_pooling_in_the_older_spelling(folder):
    _, saved = save_embedder(folder, "mean")
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (saved / "1_Pooling/config.json").write_text(json.dumps(flags | {"include_prompt": True}))
    convert(saved)
    assert stored(saved)["llama.pooling_type"] == gguf.PoolingType.LAST


def test_pooling_that_llama_cpp_lacks_is_not_replaced(folder):
    _, saved = save_embedder(folder, "max")
    change(saved / "config.json", architectures=["LlamaForCausalLM"], tie_word_embeddings=True)
    assert "pooling by max" in convert(saved).notes[0]
    assert "llama.pooling_type" not in stored(saved)


def test_mistrals_window_is_kept(tmp_path):
    original = oracle.save_model(tmp_path, transformers.MistralConfig(**SIZES, sliding_window=8))
    assert error(converted(tmp_path)(TOKENS).logits, original(TOKENS).logits) < 1e-3
    assert stored(tmp_path)["llama.context_length"] == 8

    # That model's context is as long as its window.
    converted(tmp_path).save_pretrained(tmp_path / "again")
    assert error(converted(tmp_path / "again")(TOKENS).logits, original(TOKENS).logits) < 1e-3


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_a_window_that_no_layer_has_is_no_contradiction(tmp_path, family):
    settings = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
    settings |= {"layer_types": ["full_attention"] * 2}
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    original = oracle.save_model(tmp_path, config)
    assert error(converted(tmp_path)(TOKENS).logits, original(TOKENS).logits) < 1e-3


@pytest.mark.parametrize("is_scaled", [True, False])
@pytest.mark.parametrize("has_head", [True, False])
def test_t5s_scale_of_the_logits_is_kept(tmp_path, is_scaled, has_head):
    sizes = {"vocab_size": 640, "d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 1}
    config = transformers.T5Config(**sizes, tie_word_embeddings=is_scaled)
    original = oracle.save_model(tmp_path, config, transformers.AutoModelForSeq2SeqLM)
    if has_head:
        original.lm_head.weight = torch.nn.Parameter(original.lm_head.weight.flip(0))
        tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
        tensors["lm_head.weight"] = original.lm_head.weight.data
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    found, expected = (
        it(TOKENS, decoder_input_ids=TOKENS) for it in (converted(tmp_path), original)
    )
    assert error(found.logits, expected.logits) < 1e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"is_causal": False}, "bidirectional attention"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModel": "own.Own"}}, "OwnFor"),
    ],
)
def test_a_setting_that_no_key_holds_keeps_the_names(folder, settings, cause):
    change(folder / "config.json", **settings)
    report = convert(folder)
    assert report.layout != "llama.cpp"
    assert cause in report.notes[0]


def test_a_layers_extra_tensor_is_not_dropped(folder):
    name = "model.layers.1.self_attn.q_norm.weight"
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(tensors | {name: torch.ones(16)}, folder / "model.safetensors")
    assert name in [tensor.name for tensor in convert(folder).tensors]
