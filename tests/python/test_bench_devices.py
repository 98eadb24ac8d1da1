"""`packmul bench --device`. Nothing here depends on how fast anything is."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import packmul
from packmul.bench import diffusers_peer, grid, machine, memory
from packmul.bench.timing import Contender, Timing, WrongResultError, race_graphs
from packmul.cli.main import main
from packmul.devices import plain

QUICK = ["bench", "--device", "cpu", "--shape", "80x256", "--seconds", "0.0001", "--json"]
TARGETS = str(Path(__file__).parents[2] / "benchmarks/gpu.py")


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    monkeypatch.syspath_prepend(Path(TARGETS).parent)
    monkeypatch.setattr(memory, "last_level_cache_bytes", lambda: 32 << 10)


@pytest.fixture
def without_diffusers(monkeypatch):
    diffusers_peer._load.cache_clear()
    monkeypatch.setitem(sys.modules, "diffusers.quantizers.gguf.utils", None)
    yield
    diffusers_peer._load.cache_clear()


def test_the_report_holds_what_was_measured(capsys):
    assert main([*QUICK, "--formats", "q4_k,nf4", "--rows", "1,520"]) == 0
    output = capsys.readouterr()
    document = json.loads(output.out)
    here, results = document["machine"], document["results"]
    assert here["backend"] == packmul.backend()
    assert f"{packmul.backend()} back end" in output.err
    assert packmul.backend().reason in output.err
    assert [(it["format"], it["rows"], it["copies"]) for it in results] == [
        ("q4_k", 1, 12), ("q4_k", 520, 1), ("nf4", 1, 12), ("nf4", 520, 1),
    ]  # fmt: skip
    assert ["diffusers" not in it for it in results] == [False, False, True, True]
    for it in results:
        ours = it["packmul"]["seconds"]
        assert it["speedup_over_plain"] == it["plain"]["seconds"] / ours
        if decoders := [way["seconds"] for way in it.get("diffusers", {}).values()]:
            assert it["speedup_over_diffusers"] == min(decoders) / ours
        assert it["speedup_over_dense_bf16"] == it["dense_bf16"]["seconds"] / ours
    bandwidth = max(here["limits"]["copy_gb_s"], here["limits"]["read_gb_s"]) * 1e9
    share = 80 * 144 / results[0]["packmul"]["seconds"] / bandwidth
    rows = [line.split("|") for line in output.err.splitlines() if line.startswith("| q4_k")]
    assert [it[4].strip() for it in rows] == [f"{share:.0%}", ""]


def test_every_format_passes_its_checks_without_diffusers(capsys, without_diffusers):
    options = ["fp8_block", "fp8_tensor", "int4_g32"]
    assert main([*QUICK, "--rows", "2", "--formats", *packmul.formats(), *options]) == 0
    output = capsys.readouterr()
    assert len(json.loads(output.out)["results"]) == len(packmul.formats()) + len(options)
    assert "diffusers: not measured" in output.err


def test_a_forced_back_end_is_explained_in_both_headers(run_python):
    printed = run_python(
        """
        import sys
        sys.modules["diffusers"] = None
        from packmul.bench import machine, memory
        from packmul.cli.main import main
        memory.last_level_cache_bytes = lambda: 32 << 10
        names = "read_gb_s", "int8_gop_s", "bf16_gop_s", "f32_gop_s"
        machine._native.measure_limits = lambda threads: dict.fromkeys(names, 1.0)
        for more in [], ["--device", "cpu"]:
            quick = "bench --shape 64x256 --seconds 0.001 --formats q4_0 --rows 1"
            assert main(quick.split() + more) == 0
        """,
        PACKMUL_BACKEND="torch",
    )
    assert printed.count("torch back end") == 2
    assert printed.count("No faster back end: PACKMUL_BACKEND=torch forces it") == 2


def test_a_wrong_decoder_is_not_timed(monkeypatch, capsys, without_diffusers):
    monkeypatch.setattr(plain.engine, "decode", lambda weight, out, divisor: out.fill_(0.02))
    assert main([*QUICK, "--formats", "q4_0", "--rows", "1"]) != 0
    assert "q4_0, 80 x 256, 1 row: plain gave a wrong result" in capsys.readouterr().err


def test_copies_lie_apart_and_exceed_the_cache(device):
    here = replace(machine.survey("cpu", 1e-4), device=str(device), last_level_cache_bytes=1 << 16)
    weight = grid.Grid(here, (64, 256), [1], 1).packed("q4_0")
    copies = weight.clones(torch.bfloat16, weight.copies(1))
    assert len({it._tiles.data_ptr() for it in copies}) * 64 * 144 >= 4 << 16
    assert {it.device for it in copies} == {device}


def test_the_peer_uploads_nothing_after_its_first_call():
    weight = packmul.quantize(torch.randn(16, 256), "q5_k")
    x, blocks, constants = torch.eye(256), weight.to_blocks(), diffusers_peer.KeptConstants()
    with constants:
        diffusers_peer.linear(x, blocks, name="q5_k", dtype=torch.float32)
    for mode, uploads in (constants, False), (diffusers_peer.KeptConstants(), True):
        with torch.profiler.profile() as profile, mode:
            y = diffusers_peer.linear(x, blocks, name="q5_k", dtype=torch.float32)
        assert any(it.name == "aten::lift_fresh" for it in profile.events()) == uploads
        assert torch.equal(y.T, weight.dequantize())


@pytest.mark.parametrize(
    ("rows", "seconds", "missed"),
    [
        (1, 1.0, ""),
        (1, 1.1, "73% of the bandwidth, not 80%"),
        (1, 4.0, "20% of the bandwidth, not 80%; behind PyTorch's int4"),
        (32, 1.0, ""),
        (32, 1.25, "2.00 x bf16, not 2.5"),
        (512, 2.5, ""),
        (512, 5.0, "0.50 x bf16, not 1.0"),
        (4096, 2.0, "1.25 x bf16, not 1.3"),
    ],
)
def test_missed_targets_are_named(rows, seconds, missed):
    times = {"packmul": seconds, "dense_bf16": 2.5, "pytorch int4": 3.0}
    timings = {name: Timing(it, 1, 0) for name, it in times.items()}
    cell = grid.Cell("q4_k", (4096, 4096), rows, 80 * 10**9, 1, timings)
    assert "; ".join(runpy.run_path(TARGETS)["missed_targets"](cell, 100)) == missed


def test_a_missed_target_fails_the_run_and_keeps_its_figures(tmp_path, capsys):
    script = runpy.run_path(TARGETS)
    arguments = "--device cpu --shapes 32x256 --rows 2 --seconds 0.0001 --json"
    for least, status in (0, 0), (1e9, 1):
        script["SPEEDUPS_OVER_BF16"][range(2, 33)] = least
        assert script["main"]([*arguments.split(), str(tmp_path / "cells.json")]) == status
        assert capsys.readouterr().out.endswith(f"{status} of 1 cells miss a target\n")
    (cell,) = json.loads((tmp_path / "cells.json").read_text())["results"]
    assert (cell["shape"], cell["rows"]) == ([32, 256], 2)


class PretendGpu:
    """Work advances a clock, at once or in each replay of the graph that captured it."""

    def __init__(self, monkeypatch):
        self.now, self.captured = 0.0, None
        gpu = self

        class Graph:
            def capture_begin(self):
                self.work = gpu.captured = []

            def capture_end(self):
                gpu.captured = None

            def replay(self):
                for work in self.work:
                    work()

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.time = gpu.now

            def elapsed_time(self, end):
                return (end.time - self.time) * 1e3

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def contender(self, seconds, copies, in_a_graph=1.0):
        def run():
            result, value = torch.zeros(1), 1.0 if self.captured is None else in_a_graph

            def work():
                self.now += seconds
                result.fill_(value)

            work() if self.captured is None else self.captured.append(work)
            return result

        return Contender(str(seconds), run, torch.ones(1), 0, copies=copies)


def test_graphs_give_the_time_of_one_call(monkeypatch):
    gpu = PretendGpu(monkeypatch)
    timings = race_graphs([gpu.contender(1e-5, 6), gpu.contender(0.3, 1)], 0.01)
    assert [it.seconds for it in timings.values()] == pytest.approx([1e-5, 0.3])
    with pytest.raises(WrongResultError):
        race_graphs([gpu.contender(1e-5, 2, in_a_graph=2.0)], 0.01)
