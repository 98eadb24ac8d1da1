"""`/v1/embeddings` through OpenAI's client, against sentence-transformers' own `encode`."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import packmul
from accuracy import error
from packmul.cli.main import main
from packmul.cli.serve import embedder, embeddings
from servers import KEY, PATIENCE, command, running, wait_until
from tiny_models import formats

WORDS = ["[PAD]", "query", *"abcdefgh"]
TEXTS = ["a b c", "h", "d e f g h a b", "b b"]
CONTEXT, SIZE = 24, 48


def word_tokenizer():
    words = tokenizers.models.WordLevel({it: i for i, it in enumerate(WORDS)}, "[PAD]")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its prompt, pooling and Dense module are not what a server would guess."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("embedder")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(), pad_token="[PAD]"
    )
    tokenizer.save_pretrained(folder)
    first = modules.Transformer(str(folder), max_seq_length=CONTEXT)
    parts = [first, modules.Pooling(64, "max"), modules.Dense(64, SIZE), modules.Normalize()]
    prompts = {"prompts": {"query": "query "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=parts, device="cpu", **prompts)
    model.save(str(folder / "tiny"), create_model_card=False)
    return folder / "tiny"


@pytest.fixture(scope="module")
def model(folder):
    return SentenceTransformer(str(folder), device="cpu")


def serve(model):
    return running(embeddings.EmbeddingApi(embedder.Embedder(model, 16), "tiny", None, KEY))


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture
def passes(server, model):
    """`seen` has each batch's number of texts. Batches wait while `gate` is cleared."""

    def watch(_, given):
        spy.seen.append(len(given[0]["input_ids"]))
        assert spy.gate.wait(PATIENCE)

    spy = SimpleNamespace(seen=[], gate=Event())
    spy.gate.set()
    wait_until(lambda: not server.jobs)
    with model[0].register_forward_pre_hook(watch):
        yield spy
        spy.gate.set()


def ask(client, texts=TEXTS, **options):
    return client.embeddings.create(model="any", input=texts, **options)


def vectors(client, texts=TEXTS, **options):
    return torch.tensor([it.embedding for it in ask(client, texts, **options).data])


def assert_encodes(ours, model, texts=TEXTS, **options):
    torch.testing.assert_close(ours, model.encode(texts, convert_to_tensor=True, **options))


def test_the_answer_has_the_vectors_of_encode_in_openais_form(server, model):
    answer = ask(server.client, encoding_format="float")
    openai.types.CreateEmbeddingResponse.model_validate(answer.to_dict())
    assert [it.index for it in answer.data] == [0, 1, 2, 3]
    assert answer.usage.to_dict() == {"prompt_tokens": 17, "total_tokens": 17}
    assert_encodes(floats := torch.tensor([it.embedding for it in answer.data]), model)
    written = [it.embedding for it in ask(server.client, encoding_format="base64").data]
    assert [
        np.frombuffer(base64.b64decode(it), "<f4").tolist() for it in written
    ] == floats.tolist()
    longest = "a " * (CONTEXT - 1)
    assert_encodes(vectors(server.client, longest), model, [longest])


def test_fewer_dimensions_have_unit_length_if_the_models_vectors_do(server, model):
    shortened = vectors(server.client, dimensions=5)
    assert_encodes(shortened, model, truncate_dim=5, normalize_embeddings=True)
    table = modules.StaticEmbedding(word_tokenizer(), torch.randn(len(WORDS), 8))
    with serve(static := SentenceTransformer(modules=[table], device="cpu")) as other:
        assert_encodes(vectors(other.client, dimensions=5), static, truncate_dim=5)
        assert ask(other.client).usage.total_tokens == 13


def test_clients_share_a_batch(server, model, passes):
    texts = [[f"{it} a", f"{it} " * (i + 1)] for i, it in enumerate("abcdefgh")]
    passes.gate.clear()
    with ThreadPoolExecutor(9) as pool:
        pool.submit(ask, server.client, "a")
        wait_until(lambda: passes.seen)
        answers = pool.map(lambda it: vectors(server.client, it), texts)
        wait_until(lambda: len(server.jobs) == 9)
        passes.gate.set()
    assert passes.seen == [1, 16]
    for ours, own in zip(answers, texts, strict=True):
        assert_encodes(ours, model, own)


def test_a_long_request_does_not_hold_up_a_short_one(server, model, passes, monkeypatch):
    monkeypatch.setattr(embedder, "PASS_TOKENS", 1)
    passes.gate.clear()
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(vectors, server.client)
        wait_until(lambda: passes.seen)
        pool.submit(ask, server.client, "a")
        wait_until(lambda: len(server.jobs) == 2)
        passes.gate.set()
    assert passes.seen == [1, 2, 1, 1]
    assert_encodes(long.result(), model)


def test_a_client_that_hangs_up_stops_its_texts(server, passes, monkeypatch):
    monkeypatch.setattr(embedder, "PASS_TOKENS", 1)
    passes.gate.clear()
    with pytest.raises(openai.APITimeoutError):
        ask(server.client, timeout=0.3)
    wait_until(lambda: passes.seen and server.jobs[0].is_over)
    passes.gate.set()
    wait_until(lambda: not server.jobs)
    assert passes.seen == [1]


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [(lambda *_: 1 / 0, "division by zero"), (lambda _, __, y: y * torch.nan, "NaN")],
)
def test_a_failure_ends_its_request_and_not_the_server(server, model, hook, complaint):
    failing = pytest.raises(openai.InternalServerError, match=complaint)
    with model[2].linear.register_forward_hook(hook), failing:
        ask(server.client)
    assert_encodes(vectors(server.client), model)


@pytest.mark.parametrize(
    ("texts", "options", "complaint"),
    [
        (["a", "a " * CONTEXT], {}, "input 1 has 25 tokens, but the context holds 24"),
        ("a" * 1000, {}, "input 0 has 1000 characters"),
        (["a b c"] * 26, {}, "100 tokens in all"),
        (["a"] * 2049, {}, "at most 2048"),
        ([], {}, "at least 1 item"),
        (["a", ""], {}, "input.1: .* at least 1 character"),
        ([[1, 2]], {}, "send texts"),
        ([1, 2], {}, "send texts"),
        ("a", {"dimensions": SIZE + 1}, "dimensions is 49, but .* have 48"),
        ("a", {"dimensions": 0}, "dimensions: .* greater than"),
        ("a", {"encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_bad_request_is_refused_before_it_runs(
    server, passes, monkeypatch, texts, options, complaint
):
    monkeypatch.setattr(embeddings, "MOST_TOKENS", 100)
    with pytest.raises(openai.BadRequestError, match=complaint):
        ask(server.client, texts, **options)
    assert not passes.seen


def test_a_chat_and_a_wrong_key_are_refused(server):
    with pytest.raises(openai.NotFoundError, match="tiny is an embedding model, which answers"):
        server.client.chat.completions.create(model="tiny", messages=[])
    with pytest.raises(openai.AuthenticationError):
        ask(server.client.with_options(api_key="wrong"))


def test_the_command_packs_a_published_model():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["It rains.", "Loans cost more now."]
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    with command(name, "--context", 8) as (client, served):
        assert set(formats(served).values()) == {"q8_0"}
        assert error(vectors(client, texts), expected) < 0.04
        with pytest.raises(openai.BadRequestError, match="holds 8"):
            ask(client, " ".join(texts))


def test_the_command_serves_a_packed_model_as_it_is_stored(folder, tmp_path, capsys):
    model = SentenceTransformer(str(folder), device="cpu")
    packmul.quantize_model(model, "q4_0", pure=True, progress=False)
    model.save(str(tmp_path), create_model_card=False)
    with command(tmp_path) as (client, served):
        assert formats(served) == formats(model)
        assert_encodes(vectors(client, "a b"), model, ["a b"])
    assert main(["serve", str(tmp_path), "--port", "0", "--format", "q5_0"]) == 1
    assert "is quantized already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "is a CrossEncoder"),
        ("modules.json", [{"type": "own.Module"}], "needs code of its own for 'own.Module'"),
        ("modules.json", [{}], "cannot load the modules of"),
        ("model.safetensors", "", "cannot load the embedding model"),
    ],
)
def test_a_model_that_cannot_be_served(folder, tmp_path, capsys, file, content, complaint):
    (shutil.copytree(folder, tmp_path / "model") / file).write_text(json.dumps(content))
    assert main(["serve", str(tmp_path / "model"), "--port", "0"]) == 1
    assert complaint in capsys.readouterr().err
