"""A GGUF's tokenizer and stop tokens, judged by llama.cpp and by real models' own tokenizers."""

import json
import random

import llama_cpp
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2

import llama_cpp_oracle as oracle
import packmul
from gguf_models import PIECES, VOCABULARY, write, write_case
from packmul.cli.run import DEFAULT_MODEL
from packmul.models.language.splitting import RULES

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6
DEEPSEEK = [
    "<\uff5cbegin▁of▁sentence\uff5c>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "<\uff5cUser\uff5c>",
]
ASCII = [*" " * 4, "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", *"!?.,-_()$+<=~`^|/'", "====="]
ASCII += ["a", "the", "Hello", "WORLD", "camelCase", "'s", "'LL", "1", "23", "4567", "3.14"]
OTHERS = ["naïve", "привет", "你好", "。", "かな", "🦙", "\xa0", "½", "٣", "“", "e\u0301"]


def random_texts(parts, count=150):
    chance = random.Random(0)
    return ["".join(chance.choices(parts, k=chance.randrange(16))) for _ in range(count)]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "vocabulary.gguf"


def written(file, model, tokens, types=None, *, more=None, **keys):
    """`types` has those of the tokens that are not normal."""
    keys |= {"model": model, "tokens": tokens}
    keys.setdefault("token_type", [(types or {}).get(token, NORMAL) for token in tokens])
    return write(
        file, "llama", {}, {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | (more or {})
    )


def assert_equals_llama_cpp(file, texts):
    tokenizer = packmul.load_tokenizer(file)
    with oracle.vocabulary(file) as peer:
        stored = [peer.token_get_text(index) for index in range(peer.n_vocab())]
        assert tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))) == stored
        ids = (llama_cpp.llama_token * 4096)()
        for text in texts:
            data = text.encode()
            for parses in (True, False):
                count = llama_cpp.llama_tokenize(
                    peer.vocab, data, len(data), ids, 4096, True, parses
                )
                assert tokenizer(text, split_special_tokens=not parses).input_ids == ids[:count], (
                    text
                )
    return tokenizer


def assert_survives_saving(tokenizer, folder, texts):
    """Beside a configuration, for whose model transformers has a tokenizer class of its own."""
    transformers.Qwen2Config().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    again = packmul.load_tokenizer(folder)
    ids = tokenizer(texts).input_ids
    assert again(texts).input_ids == ids
    assert again.batch_decode(ids) == tokenizer.batch_decode(ids)
    assert again.get_vocab() == tokenizer.get_vocab()
    assert again.special_tokens_map == tokenizer.special_tokens_map
    assert again.chat_template == tokenizer.chat_template
    assert again.model_max_length == tokenizer.model_max_length


def trained_bpe(to_pieces, alphabet):
    """On unsplit text, so that merges cross every boundary that a rule may draw."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = to_pieces
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(random_texts(ASCII + OTHERS, 3000), trainer)
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def byte_level():
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained_bpe(to_bytes, to_bytes.alphabet())
    # No merge makes the first of these, so only a rule that looks for whole words finds it.
    return {
        "tokens": [*DEEPSEEK, *tokens, "Ġunmerged", "<think>", "señor", "<mask>"],
        "types": dict.fromkeys(DEEPSEEK, CONTROL)
        | dict.fromkeys(["<think>", "señor"], USER_DEFINED),
        "merges": merges,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.is_byte_level])
def test_byte_level(file, byte_level, name):
    parts = [*ASCII, *OTHERS, *DEEPSEEK, " unmerged", "<think>", "señor"]
    if any(r"\p{Lu}" in pattern for pattern in RULES[name].patterns):
        # To llama.cpp every letter outside ASCII has both cases.
        parts = [part for part in parts if part not in ("naïve", "привет")]
    texts = random_texts(parts)
    tokenizer = assert_equals_llama_cpp(written(file, "gpt2", pre=name, **byte_level), texts)
    assert tokenizer.batch_decode(tokenizer(texts, add_special_tokens=False).input_ids) == texts


@pytest.mark.parametrize("scheme", ["never", "first"])
def test_bpe_of_plain_text(file, scheme):
    spaces = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    pieces, merges = trained_bpe(spaces, [])
    keys = {"merges": merges, "bos_token_id": 1, "metaspace.prepend_scheme": scheme}
    types = dict.fromkeys(PIECES[:3], CONTROL) | dict.fromkeys(PIECES[3:259], BYTE)
    written(file, "gpt2", PIECES[:259] + pieces, types, pre="sarvam-moe", **keys)
    assert_equals_llama_cpp(file, random_texts([*ASCII, *OTHERS, "<s>", "ж€"]))


def test_a_real_vocabulary_equals_its_own_tokenizer(file, tmp_path):
    original = tokenizers.Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    described = json.loads(original.to_str())
    controls = {token["content"]: CONTROL for token in described["added_tokens"]}
    merges = [" ".join(pair) for pair in described["model"]["merges"]]
    written(file, "gpt2", list(described["model"]["vocab"]), controls, pre="smollm", merges=merges)
    texts = random_texts([*ASCII, *OTHERS, "<|im_start|>", "<|im_end|>"])
    tokenizer = assert_equals_llama_cpp(file, texts)
    assert tokenizer(texts).input_ids == [it.ids for it in original.encode_batch(texts)]
    assert_survives_saving(tokenizer, tmp_path / "saved", texts)


def test_a_rule_that_we_lack_is_refused(file, byte_level):
    written(file, "gpt2", pre="novel", **byte_level)
    with pytest.raises(packmul.Error, match=r"vocabulary\.gguf.*the rule 'novel'"):
        packmul.load_tokenizer(file)
    assert packmul.load_tokenizer(file, pre_tokenizer="smollm").tokenize("23") == ["2", "3"]


def test_a_file_that_names_no_rule(file, byte_level):
    with pytest.warns(UserWarning, match="pre_tokenizer="):
        assert_equals_llama_cpp(written(file, "gpt2", **byte_level), random_texts(ASCII))


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, True), (False, False)])
def test_tokens_around_a_text(file, tmp_path, byte_level, bos, eos):
    keys = {"pre": "llama-bpe", "add_bos_token": bos, "add_eos_token": eos}
    tokenizer = assert_equals_llama_cpp(written(file, "gpt2", **byte_level | keys), ["", "a"])
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, 1)
    assert (tokenizer.add_bos_token, tokenizer.add_eos_token) == (bos, eos)
    assert_survives_saving(tokenizer, tmp_path / "saved", ["", "a"])
    flipped = packmul.load_tokenizer(file, add_bos_token=not bos, add_eos_token=not eos)
    assert flipped("").input_ids == [0] * (not bos) + [1] * (not eos)


def test_transformers_alone_loads_a_saved_r1_distill(file, tmp_path, byte_level):
    written(file, "gpt2", pre="deepseek-r1-qwen", add_bos_token=True, **byte_level)
    tokenizer, texts = packmul.load_tokenizer(file), random_texts(ASCII + DEEPSEEK)
    tokenizer.save_pretrained(tmp_path)
    transformers.Qwen2Config().save_pretrained(tmp_path)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (len(again), again(texts).input_ids) == (len(tokenizer), tokenizer(texts).input_ids)


def test_an_ordinary_token_with_a_role_stays_in_its_words(file, tmp_path, byte_level):
    keys = {"pre": "gpt-2", "padding_token_id": byte_level["tokens"].index("!")}
    texts = random_texts(ASCII)
    tokenizer = assert_equals_llama_cpp(written(file, "gpt2", **byte_level | keys), texts)
    assert tokenizer.decode(tokenizer.encode("a!"), skip_special_tokens=True) == "a!"
    assert tokenizer.pad_token == tokenizer.eos_token
    assert_survives_saving(tokenizer, tmp_path / "saved", texts)


def test_accents_are_composed_if_the_file_says_so(file, byte_level):
    for composes in (True, False):
        written(file, "gpt2", pre="qwen2", **byte_level | {"normalizer.nfc": composes})
        tokenizer = packmul.load_tokenizer(file)
        assert (tokenizer.encode("e\u0301") == tokenizer.encode("é")) == composes


def sentencepiece_keys(path, **options):
    processor = oracle.train_sentencepiece(path, control_symbols=["(user)"], **options)
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    keys = {
        "tokens": [piece.piece for piece in model.pieces],
        "scores": [piece.score for piece in model.pieces],
        "token_type": [piece.type for piece in model.pieces],
        "precompiled_charsmap": bytearray(model.normalizer_spec.precompiled_charsmap) or None,
    }
    return processor, keys | {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece(file, tmp_path, prefix):
    original, keys = sentencepiece_keys(
        tmp_path / "model",
        vocab_size=700,
        **oracle.LIKE_LLAMA,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
    )
    written(file, "llama", add_space_prefix=prefix, **keys)
    turns = random_texts([*ASCII, *OTHERS, "<s>", "</s>", "(user)"])
    tokenizer = assert_equals_llama_cpp(file, turns)
    texts = random_texts(ASCII + OTHERS)
    ids = tokenizer(texts).input_ids
    assert ids == original.encode(texts, add_bos=True)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == texts
    assert_survives_saving(tokenizer, tmp_path / "saved", turns)


def test_runs_of_spaces_with_equal_scores(file):
    """As in Llama 2."""
    runs = ["▁" * length for length in (2, 4, 8, 5, 16, 3, 6, 7, *range(9, 16))]
    keys = VOCABULARY | {
        "tokenizer.ggml.tokens": PIECES + runs,
        "tokenizer.ggml.scores": VOCABULARY["tokenizer.ggml.scores"] + [-1e9] * len(runs),
        "tokenizer.ggml.token_type": VOCABULARY["tokenizer.ggml.token_type"] + [1] * len(runs),
    }
    assert_equals_llama_cpp(write(file, "llama", {}, keys), [" " * n + "ab" for n in range(40)])


def test_phi_3s_markers_take_the_spaces_after_them(file):
    tokens = [*PIECES[:-1], "<|endoftext|>"]
    keys = VOCABULARY | {"tokenizer.ggml.tokens": tokens, "general.name": "Phi-3 mini"}
    texts = ["<|im_end|>\n a", "<|endoftext|>\n a", "<s> a"]
    assert_equals_llama_cpp(write(file, "llama", {}, keys), texts)


@pytest.mark.parametrize("squeezes", [True, False])
def test_unigram(file, tmp_path, squeezes):
    original, keys = sentencepiece_keys(
        tmp_path / "model", vocab_size=300, remove_extra_whitespaces=squeezes
    )
    written(file, "t5", add_space_prefix=True, remove_extra_whitespaces=squeezes, **keys)
    parts = [*ASCII, *OTHERS, "\ufb01", "\uff21"]
    # Unlike SentencePiece, llama.cpp puts no prefix before a stretch of nothing but spaces.
    turns = [text for text in random_texts([*parts, "</s>a", "(user)a"]) if text[:1].strip()]
    tokenizer = assert_equals_llama_cpp(file, turns)
    texts = random_texts(parts)
    # Where two orders of the same pieces score alike, its rounding decides.
    for ids, expected in zip(tokenizer(texts).input_ids, original.encode(texts), strict=True):
        assert sorted(ids[:-1]) == sorted(expected)
    assert_survives_saving(tokenizer, tmp_path / "saved", turns)


def test_unigram_ends_with_its_end_token(file):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "a", "b", "▁ab"]
    described = {"model": "t5", "tokens": pieces, "scores": [-1.0] * 7, "eos_token_id": 1}
    write(file, "t5encoder", {}, {f"tokenizer.ggml.{k}": v for k, v in described.items()})
    assert packmul.load_tokenizer(file)("ab b").input_ids == [6, 3, 5, 1]


@pytest.mark.parametrize("lowers", [True, False])
def test_wordpiece(file, tmp_path, lowers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    original = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    original.no_padding()
    original.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowers)
    controls = {token.content: CONTROL for token in original.get_added_tokens_decoder().values()}
    tokens = [
        piece if piece in controls else piece[2:] if piece[:2] == "##" else "▁" + piece
        for piece in map(original.id_to_token, range(original.get_vocab_size()))
    ]
    written(file, "bert", tokens, controls, **{"normalizer.lowercase": lowers})
    texts = random_texts([*ASCII, *OTHERS, "[MASK]"])
    tokenizer = assert_equals_llama_cpp(file, texts)
    pairs, expected = tokenizer(texts[1:], texts[:-1]), zip(texts[1:], texts, strict=False)
    encodings = original.encode_batch(list(expected))
    assert pairs.input_ids == [it.ids for it in encodings]
    assert pairs.token_type_ids == [it.type_ids for it in encodings]
    assert (tokenizer.cls_token, tokenizer.mask_token) == ("[CLS]", "[MASK]")
    assert_survives_saving(tokenizer, tmp_path / "saved", texts)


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
    assert tokenizer.model_max_length == 64


def test_named_templates(file, tmp_path):
    names = {"": "a", ".tool_use": "b", ".../../up": "c", "s": ["tool_use"]}
    keys = {f"tokenizer.chat_template{name}": text for name, text in names.items()}
    tokenizer = packmul.load_tokenizer(write(file, "llama", {}, VOCABULARY | keys))
    assert tokenizer.chat_template == {"default": "a", "tool_use": "b", "______up": "c"}
    assert_survives_saving(tokenizer, tmp_path / "saved", ["ab"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "rwkv"}, "is 'rwkv', and packmul knows gpt2"),
        ({"tokens": None}, "holds no tokenizer"),
        ({"tokens": [1, 2]}, "must be a list of str"),
        ({"tokens": [*PIECES[:-1], "a"]}, "has 'a' twice, as 261 and 319"),
        ({"tokens": [*PIECES[:-1], "a" * 5000]}, "over 4096 characters"),
        ({"scores": [0.0]}, "has 1 values for 320 tokens"),
        ({"scores": [float("nan")] * 320}, "must be finite"),
        ({"add_bos_token": "no"}, "must be a bool"),
        ({"model": "gpt2", "pre": "gpt-2"}, "merges' is missing"),
        ({"model": "gpt2", "pre": "gpt-2", "merges": ["ab"]}, "'ab', which is no pair"),
        ({"model": "gpt2", "pre": "llama3", "bos_token_id": 320}, "bos_token_id' must name"),
        ({"model": "t5", "precompiled_charsmap": bytearray(b"\xff" * 9)}, "charsmap' is damaged"),
    ],
)
def test_bad_vocabulary(file, keys, message):
    write(file, "llama", {}, VOCABULARY | {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    with pytest.raises(packmul.Error, match=f"vocabulary.gguf.*{message}"):
        packmul.load_tokenizer(file)


def test_generation_stops_at_the_end_of_a_turn(file):
    write_case(file, "llama", keys={"tokenizer.ggml.eot_token_id": 300})
    generation = packmul.from_pretrained(file).generation_config
    assert generation.eos_token_id == [2, 300, PIECES.index("<|im_end|>")]


@pytest.mark.parametrize(
    "markers",
    [
        ["<end_of_turn>", "<|end|>", "<|fim_pad|>", "<|file_sep|>", "<|user|>", DEEPSEEK[1]],
        ["<|return|>", "<|call|>", "<|end|>"],
    ],
)
def test_stop_tokens_are_those_of_llama_cpp(file, markers):
    keys = {
        "tokenizer.ggml.tokens": PIECES[: -len(markers)] + markers,
        "tokenizer.ggml.token_type": VOCABULARY["tokenizer.ggml.token_type"][: -len(markers)]
        + [CONTROL] * len(markers),
    }
    stops = packmul.from_pretrained(write_case(file, "llama", keys=keys)).generation_config
    with oracle.vocabulary(file) as peer:
        assert set(stops.eos_token_id) == oracle.stop_tokens(peer)


def test_a_piece_of_html_is_no_stop_token(file):
    types = VOCABULARY["tokenizer.ggml.token_type"].copy()
    types[2] = USER_DEFINED
    keys = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": 259}
    model = packmul.from_pretrained(write_case(file, "llama", keys=keys))
    assert model.generation_config.eos_token_id == 259
