"""`packmul bench MODEL`, and its models with random weights. No test depends on a real speed."""

import itertools
import json
import math
import os
import sys
from pathlib import Path

import gguf
import llama_cpp
import pytest
import torch

import packmul
from gguf_models import build, write_case
from packmul.bench import engines, language, machine, memory, search, timing
from packmul.bench.engines import Case, Setting
from packmul.cli.main import main

QUICK = ["--seconds", "1e-6", "--rounds", "1", "--new-tokens", "4", "--threads", "1"]
# As ik_llama.cpp's llama-bench prints. Repacking helps only generation, merging only prompts, and
# flash attention only beyond 16 tokens. Each first sample is cold.
STAND_IN = """#!/bin/sh
echo "$GLIBC_TUNABLES $@" >> "$0.log"
seconds=4
case "$*" in *"-gp "*"-rtr 1"*|*"-p "[1-9]*"-rtr 0"*) seconds=2;; esac
case "$*" in *"-gp 40,"*"-fa 0"*|*" 8"[,\\ ]*"-fa 1"*) seconds=$((seconds + 2));; esac
case "$*" in *"-gp "*"-mqkv 1"*) ;; *"-gp "*|*"-mqkv 1"*) seconds=$((seconds - 1));; esac
echo "["
echo "============ Repacked 15 tensors"
echo "  { \\"samples_ns\\": [ 9000000000, ${seconds}000000000 ] }"
echo "]"
"""


@pytest.fixture(autouse=True)
def _quick_machine(monkeypatch):
    monkeypatch.setattr(machine._native, "measure_limits", lambda threads: {"read_gb_s": 10.0})
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("bench") / "model.gguf", "llama")


@pytest.fixture
def random_model(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import random_model

    return random_model


def program(folder, text):
    (path := folder / "llama-bench").write_text(text)
    path.chmod(0o755)
    return path


def bench(capture, *arguments):
    """The results, and what people see."""
    assert main(["bench", *QUICK, *map(str, arguments), "--json"]) == 0
    output = capture.readouterr()
    return json.loads(output.out)["results"], output.err


def error_line(capsys, *arguments):
    assert main(["bench", *map(str, arguments)]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_each_peer_runs_each_case_at_its_best(file, tmp_path, capfd, monkeypatch):
    program(tmp_path, STAND_IN)
    monkeypatch.chdir(tmp_path)
    cases = "--prompts", 8, "--contexts", "8,40", "--sequences", 3
    results, shown = bench(capfd, file, *cases, "--ik", "llama-bench", "--rounds", 2)
    prompt, short, long, batch = results
    for result, tokens in zip(results, (8, 4, 4, 12), strict=True):
        rates = {name: it["tokens_per_second"] for name, it in result.items() if type(it) is dict}
        for name in "packmul", "llama.cpp":
            assert rates[name] == pytest.approx(2 * tokens / sum(result[name]["seconds"]))
        assert result["speedup"] == rates.pop("packmul") / max(rates.values())
    assert "ik_llama.cpp" not in batch
    fields = "tokens_per_second", "seconds", "repacking", "flash_attention", "merging"
    assert [[it["ik_llama.cpp"][name] for name in fields] for it in (prompt, short, long)] == [
        [8, [1, 1], False, False, True],
        [4, [1, 1], True, False, False],
        [4, [1, 1], True, True, False],
    ]
    first = {"case": "prompt of 8", "setting": "repack, flash", "tokens_per_second": 8 / 6}
    assert prompt["ik_llama.cpp"]["trials"][0] == first
    calls = (tmp_path / "llama-bench.log").read_text().splitlines()
    for words in "glibc.malloc.hugetlb=1 ", " -mmp 0 ", f"-m {file} ", " -t 1 ":
        assert all(words in it for it in calls)
    assert [it.partition("-rtr ")[2][:7] for it in calls if "-gp 40,4 " in it] == [
        f"1 -fa {n}" for n in (1, 0, 1)
    ]

    notes, _, table = shown.split("\n\n")
    assert all(line.startswith("- ") for line in notes.splitlines())  # llama.cpp logs nothing
    assert len({len(line) for line in table.splitlines()}) == 1
    assert "| generation after 16, 3 sequences |" in table
    assert table.splitlines()[2].endswith(" merge |")


class Modelled:
    """A peer whose time is the product of a factor for each value of its setting."""

    name, has_merging = "peer", True

    def __init__(self, factors):
        self.factors, self.calls = factors, []
        self.search = search.Search(self, lambda case: engines.Rehearsal(case, None, None, 1), 1)

    def time(self, rehearsal, repeats, setting):
        self.calls.append((rehearsal.case, setting))
        factors = [self.factors.get(it, 1) for it in setting._asdict().items()]
        if None in factors:
            raise packmul.Error("refused")
        return [math.prod(factors)]


@pytest.mark.parametrize(
    ("case", "gains", "longest"),
    [
        (Case(4096), {}, 1024),
        (Case(4096), {"repacking": False, "merging": True, "micro_batch": 128}, 1024),
        (Case(4096), {"key_cache": "q8_0", "value_cache": "q8_0", "micro_batch": 1024}, 2048),
        (Case(1500), {"flash_attention": False, "micro_batch": 1024}, 1500),
        (Case(8192, 32), {"key_cache": "q8_0", "flash_attention": False}, 2048),
    ],
)
def test_the_search_finds_each_gain_in_shorter_cases(case, gains, longest):
    peer = Modelled({("micro_batch", 256): 0.95 if "merging" in gains else 1.05})
    peer.factors |= dict.fromkeys(gains.items(), 0.9)
    finalists = peer.search.finalists(case)
    assert finalists == [Setting(**gains)]
    assert max(it.prompt for it, _ in peer.calls) == longest
    peer.calls.clear()
    assert peer.search.finalists(case) == finalists
    assert not peer.calls


def test_a_close_runner_up_gets_into_long_generation():
    peer = Modelled({("key_cache", "q8_0"): 1.02, ("flash_attention", False): 1.05})
    narrow = Setting(key_cache="q8_0", value_cache="q8_0")
    assert peer.search.finalists(Case(4096, 32)) == [Setting(), narrow]


def test_the_search_outlives_a_slow_turn_and_a_refused_setting():
    peer, case = Modelled({("key_cache", "q8_0"): None, ("micro_batch", 128): 2}), Case(8)
    settings = [Setting(), Setting(False), Setting(key_cache="q8_0"), Setting(micro_batch=128)]
    noise, time = iter([1.3, 1.1, 1, 1, 1.1, 1]), peer.time
    peer.time = lambda *arguments: [next(noise) * time(*arguments)[0]]
    assert peer.search.best(case, *settings) == Setting()
    assert [it.get("error") for it in peer.search.take_trials()].count("refused") == 1
    assert next(noise, None) is None
    with pytest.raises(packmul.Error, match="refused"):
        Modelled(peer.factors).search.best(case, *settings[2:])


def test_each_setting_reaches_llama_bench(file, tmp_path):
    peer = engines.IkLlamaCpp(file, program(tmp_path, STAND_IN))
    setting = Setting(False, True, 128, "q8_0", "f16", True)
    assert str(setting) == "flash, merge, batch 128, K q8_0"
    peer.time(engines.Rehearsal(Case(8), None, None, 1), 1, setting)
    words = "-rtr 0 -fa 1 -ub 128 -ctk q8_0 -ctv f16 -mqkv 1 -muge 1 -rcache 1\n"
    assert (tmp_path / "llama-bench.log").read_text().endswith(words)


def test_llama_cpp_takes_each_setting_and_reads_a_context_once(file, tmp_path, monkeypatch):
    path = write_case(tmp_path / "wide.gguf", "mistral")
    rehearsal = engines.Packmul(packmul.from_pretrained(path)).rehearse(Case(40, 2, 2))
    peer, sizes, reads = engines.LlamaCpp(path), [], []
    decode = llama_cpp.llama_decode
    monkeypatch.setattr(
        llama_cpp, "llama_decode", lambda *it: reads.append(it[1].n_tokens) or decode(*it)
    )
    narrow = Setting(False, True, 32, "q8_0", "q8_0")
    for setting in Setting(), narrow, Setting(), narrow:
        peer.time(rehearsal, 1, setting)  # It checks the logits.
        with peer.context(rehearsal.case, setting) as context:
            peer.start_after(context, rehearsal.tokens[:, :40], setting)
            sizes.append(llama_cpp.llama_state_get_size(context))
            assert llama_cpp.llama_n_ubatch(context) == min(setting.micro_batch, 84)
    assert reads == [80, 2, 2] * 2 + [2, 2] * 2
    assert sizes[1] / sizes[0] == pytest.approx(8.5 / 16, abs=0.03)
    with pytest.raises(packmul.Error, match=r"cannot run .*KV q8_0.* block size"):
        engines.LlamaCpp(file).time(rehearsal, 1, narrow)  # Its heads have 16 values.


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has transparent huge pages")
def test_huge_pages_go_under_new_memory_only(monkeypatch):
    asked, page = [], 2 << 20
    old = memory.huge_page_bytes(4 * page)
    monkeypatch.setattr(memory, "_advise", lambda address, *_: asked.append(address))
    with engines._allocating_huge_pages():
        new = memory.huge_page_bytes(4 * page)
    assert {new.ctypes.data + it * page for it in range(4)} <= set(asked)
    assert old.ctypes.data + page not in asked


def test_generation_is_timed_whole_without_its_prompt_or_speculation(file, monkeypatch):
    """The clock counts the tokens that the model reads."""
    model, read = packmul.from_pretrained(file, progress=False), []

    def note(layer, inputs):
        assert os.environ["PACKMUL_SPECULATE"] == "0"
        read.append(inputs[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(note)
    model.generation_config.eos_token_id = list(range(model.config.vocab_size))
    monkeypatch.setenv("PACKMUL_SPECULATE", "1")
    monkeypatch.setattr(language.time, "perf_counter", lambda: sum(read))
    ours = engines.Packmul(model)
    for case in Case(9), Case(9, 5), Case(9, 5, 3):
        assert ours.time(ours.rehearse(case), 2) == [case.timed_tokens] * 2
    assert os.environ["PACKMUL_SPECULATE"] == "1"


def test_engines_take_turns_and_a_slow_way_drops_out():
    calls = []

    def way(name, seconds):
        return lambda: calls.append(name) or [9, seconds]

    ways = {"a": {0: way("a", 5)}, "b": {0: way("b", 1), 1: way("c", 1.05), 2: way("d", 2)}}
    turns = timing.race_long_calls(ways, 3)
    assert "".join(calls) == "abcd" + "cba" + "abc"
    assert turns == {"a": {0: [5] * 3}, "b": {0: [1] * 3, 1: [1.05] * 3, 2: [2]}}


@pytest.mark.parametrize("spoil", [torch.nn.init.normal_, lambda it: it.fill_(torch.nan)])
def test_a_model_that_computes_something_else_is_not_timed(file, capsys, monkeypatch, spoil):
    model = packmul.from_pretrained(file, progress=False)
    spoil(model.model.norm.weight.data)
    monkeypatch.setattr(packmul, "from_pretrained", lambda *_, **__: model)
    assert "llama.cpp (repack, flash)" in error_line(capsys, file, *QUICK, "--contexts", 8)


def test_usual_cases_beyond_the_context_are_left_out(file, capsys):
    results, shown = bench(capsys, file, "--no-llama-cpp")
    cases = [(it["prompt"], it["sequences"], it["speedup"]) for it in results]
    assert cases == [(16, 1, None), (16, 8, None)]
    assert "64 tokens: prompt of 512; prompt of 4,096; generation after 4,096" in shown


@pytest.mark.parametrize("kind", ["folder", "encoder", "packed again", "refused", "not installed"])
def test_packmul_runs_alone_where_llama_cpp_cannot(file, tmp_path, capsys, monkeypatch, kind):
    arguments, words = [file], "runs alone"
    if kind == "folder":
        build("gpt2").save_pretrained(tmp_path)
        arguments, words = [tmp_path], "2 layers run fused"
    elif kind == "encoder":
        arguments = [write_case(tmp_path / "t5.gguf", "t5")]
    elif kind == "packed again":
        arguments += ["--format", "q4_0"]
    elif kind == "refused":
        keys = {"tokenizer.ggml.model": "\x1b[2J"}
        arguments, words = [write_case(tmp_path / "a.gguf", "llama", keys=keys)], r"\x1b[2J"
    else:
        monkeypatch.setitem(sys.modules, "llama_cpp", None)
        words = "llama-cpp-python"
    (result,), shown = bench(capsys, *arguments, "--contexts", 8)
    assert result["packmul"]["tokens_per_second"] > 0
    assert "llama.cpp" not in result
    assert words in shown


@pytest.mark.parametrize(
    ("script", "words"),
    [(r"printf '\033[2Jno -rtr' >&2; exit 3", r"status 3: \x1b[2Jno -rtr"), ("", "no times")],
)
def test_a_failing_llama_bench_is_named(file, tmp_path, capsys, script, words):
    ik = program(tmp_path, f"#!/bin/sh\n{script}\n")
    assert words in error_line(capsys, file, *QUICK, "--no-llama-cpp", "--ik", ik)


def test_bad_arguments_give_one_line(file, tmp_path, capsys):
    encoder = write_case(tmp_path / "encoder.gguf", "t5encoder")
    for *arguments, words in [
        ("--prompts", 8, "--prompts needs a MODEL"),
        (file, "--rows", 8, "--rows does not go with a MODEL"),
        (file, "--contexts", 0, "positive"),
        (file, "--prompts", 64, "no case fits"),
        (file, "--format", "q4k", "q4_k"),
        (file, "--ik", file, "path of a program"),
        (file, "--format", "q4_0", "--ik", sys.executable, "the peers need a GGUF"),
        (tmp_path / "missing.gguf", "missing.gguf"),
        (encoder, "cannot generate"),
        ("--json", file, "would replace the GGUF"),
    ]:
        assert words in error_line(capsys, *arguments)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3moe"])
def test_a_random_model_runs_alike_in_llama_cpp(random_model, tmp_path, capsys, architecture):
    experts = (16, 2) if architecture == "qwen3moe" else (0, 0)
    shape = random_model.Shape(architecture, 2, 256, 256, 4, 1, 64, 512, *experts, not experts[0])
    random_model.write(shape, path := tmp_path / "model.gguf")
    kinds = {it.name: it.tensor_type.name for it in gguf.GGUFReader(path).tensors}
    values = [kinds[f"blk.{n}.attn_{part}.weight"] for n, part in itertools.product((0, 1), "qv")]
    assert values == ["Q4_K", "Q4_K", "Q4_K", "Q6_K"]
    (result,), _ = bench(capsys, path, "--sequences", 2)
    assert "llama.cpp" in result
    if experts[0]:
        output = packmul.from_pretrained(path)(torch.arange(128)[None], output_router_logits=True)
        assert [len(it.topk(2).indices.unique()) for it in output.router_logits] == [16, 16]
