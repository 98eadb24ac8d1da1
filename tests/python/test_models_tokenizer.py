"""A GGUF's tokenizer and stop tokens, judged by llama.cpp and by the demo model's own tokenizer."""

import json

import llama_cpp
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import packmul
from gguf_models import PIECES, VOCABULARY, write, write_case
from packmul.cli.run import DEFAULT_MODEL

TEXTS = ["ab a b12", "Hello,  world!\n\n 1234567 it's", "naïve 中文 🙂<|im_end|>a  12"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "vocabulary.gguf"


def assert_equals_llama_cpp(file, texts=TEXTS):
    tokenizer = packmul.load_tokenizer(file)
    peer = llama_cpp.Llama(str(file), vocab_only=True, verbose=False)
    for text in texts:
        expected = peer.tokenize(text.encode(), add_bos=True, special=True)
        assert tokenizer(text).input_ids == expected
    peer.close()
    return tokenizer


@pytest.fixture(scope="module")
def published():
    return tokenizers.Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))


def byte_level_keys(published, splitter, size):
    """The first `size` tokens of a real vocabulary."""
    described = json.loads(published.to_str())
    tokens, special = list(described["model"]["vocab"])[:size], len(described["added_tokens"])
    known = set(tokens)
    merges = [" ".join(pair) for pair in described["model"]["merges"] if "".join(pair) in known]
    return VOCABULARY | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitter,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.scores": None,
        "tokenizer.ggml.token_type": [3] * special + [1] * (size - special),
    }


@pytest.mark.parametrize("splitter", ["smollm", "gpt-2", "llama-bpe", "qwen2"])
def test_byte_level(file, published, splitter):
    write(file, "llama", {}, byte_level_keys(published, splitter, 2000))
    tokenizer = assert_equals_llama_cpp(file)
    assert tokenizer.decode(tokenizer.encode(TEXTS[2], add_special_tokens=False)) == TEXTS[2]


def test_unknown_way_of_splitting_warns(file, published):
    write(file, "llama", {}, byte_level_keys(published, "novel", 300))
    with pytest.warns(UserWarning, match="how 'novel' splits"):
        packmul.load_tokenizer(file)


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece(file, prefix):
    write(file, "llama", {}, VOCABULARY | {"tokenizer.ggml.add_space_prefix": prefix})
    tokenizer = assert_equals_llama_cpp(file, TEXTS[:2])
    assert tokenizer.decode(tokenizer.encode(TEXTS[1]), skip_special_tokens=True) == TEXTS[1]


def test_unigram_ends_with_its_end_token(file):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "a", "b", "▁ab"]
    described = {"model": "t5", "tokens": pieces, "scores": [-1.0] * 7, "eos_token_id": 1}
    write(file, "t5encoder", {}, {f"tokenizer.ggml.{k}": v for k, v in described.items()})
    assert packmul.load_tokenizer(file)("ab b").input_ids == [6, 3, 5, 1]


def test_special_tokens_template_and_settings(file):
    keys = {
        "tokenizer.chat_template": "{{ bos_token }}",
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
    }
    tokenizer = packmul.load_tokenizer(write_case(file, "llama", keys=keys), padding_side="left")
    assert (tokenizer.eos_token, tokenizer.pad_token, tokenizer.padding_side) == (
        "</s>",
        None,
        "left",
    )
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>"
    )


def test_generation_stops_at_the_end_of_a_turn(file):
    write_case(file, "llama", keys={"tokenizer.ggml.eot_token_id": 300})
    generation = packmul.from_pretrained(file).generation_config
    assert generation.eos_token_id == [2, 300, PIECES.index("<|im_end|>")]
