"""`packmul serve` through OpenAI's client, on a free port of loopback, against `generate`."""

import http.client
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partialmethod
from threading import Event
from types import SimpleNamespace

import openai
import pytest
import torch

import packmul
from chat_models import CONTEXT, END, generated, turn, write_chat_model
from packmul._base import precision
from packmul.cli.main import _build_parser, main
from packmul.cli.serve import scheduler as scheduling
from packmul.cli.serve.completions import CompletionApi
from packmul.cli.serve.server import announce
from packmul.fusion import drafts, steps
from servers import KEY, PATIENCE, client_of, running, wait_until

HELLO = [turn("user", "Hello")]

# OpenAI's client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("serve"))


@pytest.fixture(scope="module")
def loaded(folder):
    model = packmul.from_pretrained(folder, "q8_0", pure=True, progress=False)
    return model, packmul.load_tokenizer(folder)


@pytest.fixture(scope="module")
def start(loaded):
    with ExitStack() as stack:

        def start(key=KEY, parallel=16):
            scheduler = scheduling.Scheduler(loaded[0], parallel)
            api = CompletionApi(scheduler, loaded[1], "tiny", CONTEXT, key)
            return stack.enter_context(running(api))

        yield start


@pytest.fixture(scope="module")
def server(start):
    return start()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def passes(monkeypatch):
    """`seen` has each pass's numbers of tokens. Passes wait while `gate` is cleared."""
    spy = SimpleNamespace(seen=[], gate=Event())

    def watched(self, original, tokens):
        spy.seen.append([len(tokens) // self.batch] * self.batch)
        assert spy.gate.wait(PATIENCE)
        original(self, tokens)

    for name in "read", "run":
        monkeypatch.setattr(steps.Steps, name, partialmethod(watched, getattr(steps.Steps, name)))
    spy.gate.set()
    yield spy
    spy.gate.set()


def complete(client, prompt="Once", **options):
    options = {"max_tokens": 24, "temperature": 0} | options
    return client.completions.create(model="tiny", prompt=prompt, **options)


def text_of(client, prompt="Once", **options):
    return complete(client, prompt, **options).choices[0].text


def chat(client, messages=HELLO, **options):
    options = {"max_completion_tokens": 24, "temperature": 0} | options
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def post(client, body, **headers):
    """A connection on which a completion was asked for, for what OpenAI's client cannot send."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=PATIENCE)
    connection.request("POST", "/v1/completions", body, headers | client.auth_headers)
    return closing(connection)


def test_a_chat_has_the_answer_of_generate(client, loaded):
    parts = [{"type": "text", "text": "Hello"}]
    answer = chat(client, [turn("developer", "Be brief."), turn("user", parts)], stop=None, n=1)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    messages = [turn("system", "Be brief."), *HELLO]
    assert answer.choices[0].message.content == generated(*loaded, messages, 24)
    assert answer.choices[0].finish_reason == "length"
    prompt = len("system: Be brief.$user: Hello$assistant: ")
    assert list(answer.usage.to_dict().values()) == [24, prompt, prompt + 24]


def test_a_stream_has_the_same_answer_in_pieces(client):
    whole = chat(client)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [it.choices[0] for it in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(it.delta.content for it in choices) == whole.choices[0].message.content
    assert [it.finish_reason for it in choices] == [None] * (len(choices) - 1) + ["length"]
    assert len(choices) > 4
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_completion_takes_text_or_tokens(client, loaded):
    openai.types.Completion.model_validate(complete(client).to_dict())
    expected, tokens = generated(*loaded, "Once", 24), loaded[1]("Once").input_ids
    for prompt in ("Once", ["Once"], tokens, [tokens]):
        assert text_of(client, prompt) == expected
    assert "".join(it.choices[0].text for it in complete(client, stream=True)) == expected


def test_an_answer_ends_at_a_stop_string_an_end_token_or_the_context(client):
    text = text_of(client, max_tokens=80)
    stop = next(it for i in range(10, 60) if (it := text[i : i + 2]).isascii())
    before = text[: text.index(stop)]
    answer = complete(client, max_tokens=80, stop=["never", stop])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (before, "stop")
    assert answer.usage.completion_tokens < 80
    chunks = complete(client, max_tokens=80, stop=stop, stream=True)
    assert "".join(it.choices[0].text for it in chunks) == before

    answer = complete(client, logit_bias={END: 100})
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("", "stop")
    assert complete(client, "a" * (CONTEXT - 3), max_tokens=None).usage.completion_tokens == 3


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.3}, {"repetition_penalty": 3.0}],
    ids=str,
)
def test_a_seed_gives_the_samples_of_generate(client, loaded, settings):
    torch.manual_seed(5)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0} | settings
    expected = generated(*loaded, "Once", 24, **options)
    assert text_of(client, temperature=0.7, seed=5, extra_body=settings) == expected
    assert text_of(client, temperature=0.7, extra_body=settings) != expected


def test_the_models_own_settings_are_the_default(client, loaded, monkeypatch):
    monkeypatch.setattr(loaded[0].generation_config, "top_k", 1)
    assert text_of(client, temperature=None) == text_of(client)
    assert text_of(client, temperature=None, extra_body={"top_k": 0}) != text_of(client)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_lone_request_speculates_and_keeps_its_tokens(server, monkeypatch, temperature):
    def ask(**options):
        return text_of(server.client, temperature=temperature, seed=1, **options)

    def run(self, tokens):
        lengths.append(len(tokens))
        if len(lengths) == 3:  # another request joins it for a few steps
            others.append(pool.submit(ask, max_tokens=4))
            wait_until(lambda: len(server.jobs) == 2)
        original(self, tokens)

    def propose(self, text, most, costs):
        draft = answer[len(text) :][: min(most, 5)]
        return draft if len(text) % 3 else [*draft[:2], END][:most], 6

    with monkeypatch.context() as patch:
        patch.setenv("PACKMUL_SPECULATE", "0")
        advance, jobs = scheduling.Job.advance, []
        patch.setattr(scheduling.Job, "advance", lambda *it: jobs.append(it[0]) or advance(*it))
        expected, answer = ask(max_tokens=60, presence_penalty=1), jobs[0].tokens
        assert jobs[0].drafts is None
    wait_until(lambda: not server.jobs)
    lengths, others, original = [], [], steps.Steps.run
    monkeypatch.setattr(steps.Steps, "run", run)
    monkeypatch.setattr(drafts.NgramDrafts, "propose", propose)
    with ThreadPoolExecutor(1) as pool:
        assert ask(max_tokens=60, presence_penalty=1) == expected
        assert others[0].result()
    assert 4 < len(lengths) < 25


@pytest.mark.parametrize(("frequency", "presence"), [(-0.3, 0), (0, 2)])
def test_penalties_count_the_answers_tokens(client, loaded, frequency, presence):
    def penalize(tokens, scores):
        answer, scores = tokens[0, len("Once") :].tolist(), scores.clone()
        for token in set(answer):
            scores[0, token] -= frequency * answer.count(token) + presence
        return scores

    text = text_of(client, frequency_penalty=frequency, presence_penalty=presence)
    assert text == generated(*loaded, "Once", 24, logits_processor=[penalize]) != text_of(client)


def test_eight_clients_share_steps_and_get_what_they_get_alone(server, passes):
    def ask(i):
        prompt = f"Client {i} says" + " more" * 2**i
        return text_of(server.client, prompt, max_tokens=20 + i, temperature=i % 2, seed=i)

    alone = list(map(ask, range(8)))
    assert len(set(alone)) == 8
    wait_until(lambda: not server.jobs)
    passes.gate.clear()
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(ask, range(8))
        wait_until(lambda: len(server.jobs) == 8)
        passes.gate.set()
        assert list(together) == alone
    assert [1] * 8 in passes.seen
    assert max(map(sum, passes.seen)) == scheduling.PROMPT_CHUNK


def test_a_long_prompt_does_not_hold_up_a_short_one(client, passes):
    passes.gate.clear()
    streams = [complete(client, "a" * 1000, max_tokens=2, stream=True)]
    wait_until(lambda: passes.seen)
    streams.append(complete(client, "short", max_tokens=2, stream=True))
    passes.gate.set()
    assert all(map(list, streams))
    assert passes.seen == [[256], [256], [5], [256], [1], [232], [1]]


def test_a_prompt_in_chunks_has_the_answer_of_generate(client, loaded, monkeypatch):
    prompt = " ".join(map(str, range(200)))
    monkeypatch.setattr(precision, "_default_precision", None)  # restores it afterwards
    packmul.set_precision("exact")
    assert text_of(client, prompt) == generated(*loaded, prompt, 24)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_generation(server, passes, stream):
    wait_until(lambda: not server.jobs)
    passes.gate.clear()
    with post(server.client, json.dumps({"prompt": "Once", "temperature": 0, "stream": stream})):
        wait_until(lambda: passes.seen)
    wait_until(lambda: server.jobs[0].is_over)
    passes.gate.set()
    wait_until(lambda: not server.jobs)
    assert passes.seen == [[4]]


def test_requests_wait_for_a_place_until_too_many_do(start, passes, monkeypatch):
    monkeypatch.setattr("packmul.cli.serve.jobs.MOST_WAITING", 1)
    client = start(parallel=1).client
    passes.gate.clear()
    streams = [complete(client, stream=True) for _ in range(2)]
    with pytest.raises(openai.InternalServerError, match="too many requests"):
        complete(client)
    passes.gate.set()
    assert {"".join(it.choices[0].text for it in each) for each in streams} == {text_of(client)}
    assert max(map(len, passes.seen)) == 1


@pytest.mark.parametrize("name", ["read", "run"])
def test_a_failed_step_fails_its_request_and_not_the_server(client, monkeypatch, name):
    def fail(self, tokens):
        raise MemoryError

    expected = text_of(client)
    with monkeypatch.context() as patch:
        patch.setattr(steps.Steps, name, fail)
        with pytest.raises(openai.InternalServerError, match="MemoryError"):
            complete(client)
        with pytest.raises(openai.APIError, match="MemoryError"):
            list(complete(client, stream=True))
    assert text_of(client) == expected


@pytest.mark.parametrize(
    ("ask", "options", "complaint"),
    [
        (complete, {"prompt": "a" * CONTEXT, "max_tokens": None}, "has 1024 tokens"),
        (complete, {"max_tokens": CONTEXT, "stream": True}, "has 4 tokens .* holds 1024"),
        (complete, {"prompt": ""}, "the prompt is empty"),
        (complete, {"prompt": ["a", "b"]}, "a request each"),
        (complete, {"prompt": [-1]}, "token -1 is not among"),
        (complete, {"logit_bias": {END + 1: 1}}, "token 257 is not among"),
        (complete, {"temperature": -1}, "temperature: .* greater than"),
        (complete, {"stop": ""}, "stop.0: .* at least 1"),
        (complete, {"n": 2}, "does not support n"),
        (complete, {"logprobs": 0}, "does not support logprobs"),
        (chat, {"messages": []}, "messages: .* at least 1"),
        (chat, {"messages": [turn("user", [{"type": "image_url"}])]}, "only parts of text"),
        (chat, {"response_format": {"type": "json_object"}}, "does not support response_format"),
    ],
)
def test_a_bad_request_is_refused_before_it_runs(client, passes, ask, options, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        ask(client, **options)
    assert not passes.seen


@pytest.mark.parametrize(
    ("body", "headers", "status", "complaint"),
    [
        (None, {"Content-Length": str(10**9)}, 413, "may have 98304 bytes"),
        ([b" " * 50_000] * 2, {}, 413, "may have 98304 bytes"),
        (b"{", {}, 400, "Invalid JSON"),
        (b"[]", {}, 400, "an object"),
        (rb'{"prompt": "\ud800"}', {}, 400, "Invalid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', {}, 400, "top_p"),
    ],
)
def test_a_body_that_is_too_large_or_broken(client, body, headers, status, complaint):
    with post(client, body, **headers) as connection:
        response = connection.getresponse()
        assert response.status == status
        assert complaint in json.load(response)["error"]["message"]


def test_the_key_guards_every_route(client):
    stranger = client.with_options(api_key=KEY[:-1])
    for ask in (chat, complete, lambda it: it.models.list()):
        with pytest.raises(openai.AuthenticationError):
            ask(stranger)
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings: tiny is a language model"):
        client.embeddings.create(model="tiny", input="a")


def test_without_a_key_only_web_pages_are_refused(start):
    client = start(key=None).client
    assert [it.id for it in client.models.list()] == ["tiny"]
    with pytest.raises(openai.PermissionDeniedError):
        complete(client, extra_headers={"Origin": "null"})


def test_the_default_is_loopback_and_another_host_without_a_key_is_warned_of(capsys):
    announce("tiny", _build_parser().parse_args(["serve"]).host, 1, has_key=False)
    announce("tiny", "0.0.0.0", 1, has_key=True)
    assert not capsys.readouterr().err
    announce("tiny", "0.0.0.0", 1, has_key=False)
    assert "need no key" in capsys.readouterr().err


def test_a_taken_port_and_an_empty_key_are_refused_before_loading(client, tmp_path, capsys):
    command = ["serve", str(tmp_path), "--port", str(client.base_url.port)]
    assert main(command) == 1
    assert "cannot listen on '127.0.0.1'" in capsys.readouterr().err
    assert main([*command, "--api-key", ""]) == 1
    assert "not empty" in capsys.readouterr().err


def test_the_command_serves_until_ctrl_c(folder, loaded, monkeypatch):
    def interrupt(self, tokens):
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdout", printed := io.StringIO())
    monkeypatch.setenv("PACKMUL_API_KEY", KEY)
    command = ["serve", str(folder), "--format", "q8_0", "--pure", "--port", "0"]
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(main, command)
        wait_until(lambda: "/v1" in printed.getvalue())
        with client_of(printed.getvalue().split()[-1]) as client:
            try:
                assert [it.id for it in client.models.list()] == [folder.name]
                assert text_of(client) == generated(*loaded, "Once", 24)
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="wrong").models.list()
            finally:
                monkeypatch.setattr(steps.Steps, "read", interrupt)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(complete(client, stream=True))
    assert status.result() == 130
