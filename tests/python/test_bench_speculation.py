"""benchmarks/speculation.py, on tiny random models. No test depends on a real speed."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import packmul
from gguf_models import write_case
from packmul.bench import engines, timing
from packmul.bench.engines import Case, LlamaCpp, Rehearsal, Setting

TEMPLATE = {"tokenizer.chat_template": "{{ messages[0].content }}"}


@pytest.fixture
def speculation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setenv("PACKMUL_SPECULATE", "1")
    import speculation

    monkeypatch.setattr(speculation, "TRIAL", Case(8, 2))
    monkeypatch.setattr(speculation, "TRIAL_SECONDS", 1e-6)
    monkeypatch.setattr(speculation, "PLAIN_STEPS", 5)
    monkeypatch.setattr(speculation, "tasks", lambda: {"one": "a b a b", "two": "c"})
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield speculation
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("bench") / "model.gguf", "llama", keys=TEMPLATE)


def test_a_step_keeps_the_guesses_up_to_the_first_wrong_one(speculation):
    rehearsal = Rehearsal(Case(2, 7), torch.arange(9)[None], None, 1)
    drafts = {3: [3, 0, 5], 5: [], 6: [6, 7, 8, 9, 10]}
    steps = speculation.llama_speculation.steps(rehearsal, lambda text: drafts[len(text)])
    assert [(text[-1], guesses) for text, guesses in steps] == [
        (2, [3, 0, 5]),
        (4, []),
        (5, [6, 7, 8]),
    ]


@pytest.mark.parametrize(("row_cost", "is_worth_it"), [(0, True), (20, False)])
def test_llama_cpp_drafts_as_far_as_pays(speculation, file, monkeypatch, row_cost, is_worth_it):
    """The model is its own assistant. A step costs 10 and so much a row, and a guess costs 1."""
    theirs = speculation.llama_speculation
    model, assistant = (theirs.Model(LlamaCpp(file), Setting()) for _ in range(2))
    with model.after_prompt(Rehearsal(Case(4, 12), torch.arange(5, 9)[None], None, 1)) as reader:
        text = reader.cached + reader.draft(reader.cached, 12, 0)
        rehearsal = Rehearsal(Case(4, 12), torch.tensor([text]), reader.read(text), 1)
    decode = LlamaCpp.decode

    def clocked(engine, context, tokens, *others, **options):
        decode(engine, context, tokens, *others, **options)
        return 1 if engine is assistant.engine else 10 + row_cost * (tokens.numel() - 1)

    monkeypatch.setattr(LlamaCpp, "decode", clocked)
    both = theirs.Speculation(model, assistant, rehearsal)
    (seconds,) = both.with_assistant(rehearsal).time()
    if is_worth_it:
        assert seconds == 10 + 11
    else:
        assert 12 * 10 <= seconds < both.time_with_assistant(rehearsal, 3, 0)[0]
    with pytest.raises(timing.WrongResultError):
        both.with_lookup(rehearsal._replace(logits=-rehearsal.logits)).time()


def test_lookup_waits_for_a_match_that_is_long_enough(speculation, file, monkeypatch):
    """Single tokens mislead here, and the last six repeat the first. A row costs half a step."""
    theirs, text = speculation.llama_speculation, [1, 2, 3, 4, 5, 6, 7, 5, 3, 2, 1, 2, 3, 4, 5, 6]
    rehearsal = Rehearsal(Case(6, 10), torch.tensor([text]), None, 1)
    monkeypatch.setattr(theirs, "check_agreement", lambda *_: None)
    decode = LlamaCpp.decode

    def clocked(engine, context, tokens, *others, **options):
        decode(engine, context, tokens, *others, **options)
        return 1 + tokens.numel()

    monkeypatch.setattr(LlamaCpp, "decode", clocked)
    model = theirs.Model(LlamaCpp(file), Setting())
    way = theirs.Speculation(model, None, rehearsal).with_lookup(rehearsal)
    assert (way.description, way.time()) == ("4, n=2-2", [5 * 2 + 6])


def test_the_tables_agree(speculation, file, tmp_path, capfd):
    (ik := tmp_path / "llama-bench").write_text("#!/bin/sh\necho '\"samples_ns\": [ 100000 ]'\n")
    ik.chmod(0o755)
    arguments = file, "--assistant", file, "--ik", ik, "--tokens", 9, "--rounds", 1
    assert speculation.main(list(map(str, arguments))) == 0
    output = capfd.readouterr()
    assert "llama_" not in output.err  # Two models are open at once, and neither logs.
    rates, over_ours, over_peers, over_theirs, drafts = (
        {name: cells for name, *cells in (re.split(" {2,}", it) for it in table.splitlines()[1:])}
        for table in output.out.split("\n\n")[1:]
    )
    assert len(rates) == 7
    assert rates["ik_llama.cpp"] == ["50000"] * 2
    assert list(drafts) == ["llama.cpp, n-grams", "llama.cpp, assistant"]
    for table, others in [
        (over_ours, ["packmul"]),
        (over_peers, ["llama.cpp", "ik_llama.cpp"]),
        (over_theirs, drafts),
    ]:
        assert "packmul, assistant" in table
        for way, task in itertools.product(table, (0, 1)):
            ratio = float(rates[way][task]) / max(float(rates[it][task]) for it in others)
            assert float(table[way][task]) == pytest.approx(ratio, rel=0.01, abs=0.006)


def test_other_tokens_are_refused(speculation, file, capsys, monkeypatch):
    calls = itertools.count()

    def generate(*arguments, **options):
        text, times = engines.language.timed_generate(*arguments, **options)
        return text + (next(calls) == 3), times

    monkeypatch.setattr(speculation, "timed_generate", generate)
    assert speculation.main([str(file), "--no-llama-cpp", "--tokens", "4"]) == 1
    assert "changed the tokens of the task one" in capsys.readouterr().err
    with pytest.raises(packmul.Error, match="first token"):
        speculation.Task("one", packmul.from_pretrained(file), torch.tensor([[5]]), 1)
