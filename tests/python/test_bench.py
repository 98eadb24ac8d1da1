"""The benchmarks' peers, checks and output. Nothing here depends on how fast anything is."""

import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ggml_reference
import packmul
from accuracy import error
from ggml_reference import GGML_FORMATS
from packmul.bench import ggml, grid, machine, memory, weights
from packmul.bench.timing import Contender, Timing, WrongResultError, apart_from_other_threads, race
from packmul.cli import options
from packmul.cli.main import main

SHAPE = (64, 512)
QUICK = ["bench", "--shape", "64x512", "--seconds", "0.001"]
LIMITS = {"read_gb_s": 10.0, "int8_gop_s": 400.0, "bf16_gop_s": 0.0, "f32_gop_s": 100.0}
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    monkeypatch.setattr(memory, "last_level_cache_bytes", lambda: 32 << 10)
    monkeypatch.setattr(machine._native, "measure_limits", lambda threads: LIMITS)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def _without_ggml(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "llama_cpp" else find_spec(name, *rest),
    )
    monkeypatch.setattr(ggml, "load", ggml.load.__wrapped__)


def decode(blocks, fmt):
    return ggml_reference.decode(blocks, fmt).astype(np.float64)


@pytest.mark.parametrize("fmt", GGML_FORMATS)
def test_ggml_product_matches_float64_on_every_path_and_copy(fmt):
    blocks = ggml.quantize(weights.random_weight(SHAPE).numpy(), fmt)
    weight = decode(blocks, fmt)
    for path, rows in itertools.product(ggml.paths(fmt, SHAPE), (1, 9, 70)):
        x = weights.gaussian(rows, SHAPE[1]).numpy()
        linear = ggml.Linear(ggml.Weights(blocks, fmt, SHAPE, path, copies=2), x, threads=2)
        for _ in range(2):
            linear.output[:] = np.nan
            assert error(linear(), x @ weight.T) < 0.012, (path, rows)


@pytest.mark.parametrize("fmt", GGML_FORMATS)
def test_ggml_quantizes_to_public_bytes(fmt):
    weight = weights.random_weight(SHAPE).numpy()
    info = packmul.format_info(fmt)
    blocks = ggml.quantize(weight, fmt.upper())
    assert blocks.dtype == np.uint8
    assert blocks.shape == (SHAPE[0], SHAPE[1] // info.block_values * info.block_bytes)
    assert error(decode(blocks, fmt), weight) < (
        0.9 if info.bits < 2.5 else max(3 * 2**-info.bits, 0.01)
    )


def test_ggml_repacks_where_it_can():
    can_repack = {"AVX2", "DOTPROD"} & set(ggml.features())
    assert ggml.paths("q4_0", SHAPE)[0] == ggml.PLAIN
    assert (len(ggml.paths("q4_0", SHAPE)) > 1) == bool(can_repack)
    assert "CPU_REPACK" not in ggml.paths("q4_0", (63, 512))


def test_what_would_abort_ggml_raises_instead():
    blocks = ggml.quantize(np.ones(SHAPE, np.float32), "q4_0")
    ones = ggml.Weights(blocks, "q4_0", SHAPE)
    with pytest.raises(packmul.Error, match="no format"):
        ggml.quantize(np.ones(SHAPE, np.float32), "nf4")
    with pytest.raises(packmul.Error, match="blocks of 256"):
        ggml.quantize(np.ones((4, 96), np.float32), "q4_k")
    with pytest.raises(packmul.Error, match="bytes"):
        ggml.Weights(blocks[1:], "q4_0", SHAPE)
    with pytest.raises(packmul.Error, match="cannot multiply"):
        ggml.Weights(blocks[1:], "q4_0", (63, 512), "CPU_REPACK")
    with pytest.raises(packmul.Error, match="shape"):
        ggml.Linear(ones, np.ones((1, 256), np.float32), threads=1)
    with pytest.raises(packmul.Error, match="thread"):
        ggml.Linear(ones, np.ones((1, 512), np.float32), threads=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.03,
        lambda y: y.roll(1, dims=1),
        lambda y: y.index_fill(0, torch.tensor([3]), 0),
        lambda y: y.index_fill(1, torch.tensor([0]), torch.nan),
        lambda y: y[:1],
    ],
    ids=["scaled", "shifted", "a row left out", "nan", "wrong shape"],
)
def test_a_wrong_contender_is_caught_before_anything_is_timed(spoil):
    reference = weights.gaussian(8, 64)
    calls = []

    def contender(name, result):
        return Contender(name, lambda: calls.append(name) or result, reference, 0.02)

    with pytest.raises(WrongResultError, match=r"^cheat gave"):
        race([contender("honest", reference), contender("cheat", spoil(reference))], 0.001)
    assert calls == ["honest", "cheat"]


def test_contenders_take_turns_inside_their_contexts():
    reference = torch.ones(1)
    calls = []

    def contender(name, context):
        def run():
            calls.append((name, torch.is_grad_enabled()))
            return reference

        return Contender(name, run, reference, 0, context)

    racers = [contender("a", torch.no_grad), contender("b", apart_from_other_threads)]
    timings = race(racers, 1e-6)
    assert set(calls) == {("a", False), ("b", True)}
    assert len(list(itertools.groupby(calls))) >= 5
    assert list(timings) == ["a", "b"]
    assert all(timing.samples >= 3 for timing in timings.values())


@pytest.mark.parametrize("rows", [1, 32, 33])
def test_few_rows_rotate_through_more_than_the_cache_holds(rows):
    weight = grid.Grid(machine.survey(), SHAPE, [rows], 1).packed("q4_0")
    product = weight.product("it", torch.zeros(rows, SHAPE[1]), lambda x, packed: packed)
    copies = weight.copies(1)
    addresses = {product.run().data_ptr() for _ in range(2 * copies)}
    assert copies * weight.blocks.nbytes >= 4 * memory.last_level_cache_bytes()
    assert len(addresses) == product.copies == (copies if rows <= 32 else 1)


@pytest.mark.parametrize("fmt", ["iq2_xs", "int4", "nvfp4"])
def test_a_weight_of_drawn_rows_takes_the_arithmetic_of_a_whole_one(fmt):
    """The check runs a weight of low rank in bfloat16, whose error is a third of int8's."""
    shape, x = (1536, 3072), weights.gaussian(256, 3072)
    drawn = grid.Grid(machine.survey(), shape, [len(x)], 1).packed(fmt).tensor
    errors = [
        error(torch.nn.functional.linear(x, it), x.double() @ it.dequantize().double().T)
        for it in (drawn, weights.pack_like(weights.random_weight(shape), fmt))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


@pytest.mark.parametrize(("seconds", "entries"), [(0.001, [2, 2, 2]), (1.0, [2, 1, 2])])
def test_only_a_slow_dense_peer_is_measured_once_a_row_count(monkeypatch, seconds, entries):
    raced = []

    def pretend_race(racers, *_):
        raced.append(len(racers))
        return {racer.name: Timing(seconds, 3, 0) for racer in racers}

    monkeypatch.setattr(grid, "race", pretend_race)
    cells = grid.Grid(machine.survey(), SHAPE, [8, 8, 9], 1)
    weight = cells.dense()
    for x in cells.inputs(torch.bfloat16):
        both = [weight.product(name, x) for name in ("packmul", "dense_bf16")]
        assert cells.measure(weight, x, both).seconds("dense_bf16") == seconds
    assert raced == entries


def test_json_file(tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = ["--formats", "Q4_K,f16", "q8_0", "--rows", "1,40", "--threads", "1"]
    assert main([*QUICK, *flags, "--json", str(path)]) == 0
    assert list(tmp_path.iterdir()) == [path]
    assert "ggml CPU" in capsys.readouterr().out

    document = json.loads(path.read_text())
    assert document["version"] == 2
    here = document["machine"]
    assert here["processor"]
    assert (here["backend"], here["threads"], here["limits"]) == (packmul.backend(), 1, LIMITS)
    assert {"packmul", "torch", "llama-cpp-python"} <= set(here["versions"])
    results = document["results"]
    cases = list(itertools.product(["q4_k", "f16", "q8_0"], [1, 40]))
    assert [(result["format"], result["rows"]) for result in results] == cases
    for result in results:
        ours = result["packmul"]["seconds"]
        theirs = {name: timing["seconds"] for name, timing in result["ggml"].items()}
        assert list(theirs) == ggml.paths(result["format"], SHAPE)
        assert result["speedup_over_ggml"] == min(theirs.values()) / ours
        assert result["speedup_over_dense_bf16"] == result["dense_bf16"]["seconds"] / ours
        assert result["gop_s"] == pytest.approx(2 * result["rows"] * 64 * 512 / ours / 1e9)
    assert results[0]["gb_s"] == pytest.approx(128 * 144 / results[0]["packmul"]["seconds"] / 1e9)


@pytest.mark.parametrize("fmt", ["int4", "int4_g32"])
def test_int4_runs_beside_its_own_peers(capsys, fmt):
    assert main([*QUICK, "--formats", fmt, "nf4", "fp8", "--rows", "3", "--json"]) == 0
    output = capsys.readouterr()
    int4, *others = json.loads(output.out)["results"]
    peers = int4["int4_peers"]
    assert list(peers) == ["PyTorch bfloat16", "PyTorch float32", "onnxruntime"]
    # They are oracles too: each multiplies the same codes, scales and zero points.
    assert peers["PyTorch float32"]["error"] < 1e-5
    assert min(peers, key=lambda name: peers[name]["seconds"]) in output.err
    assert [it["format"] for it in others if "int4_peers" not in it] == ["nf4", "fp8"]


def test_training_runs_beside_bf16_and_torchao(capsys):
    assert main([*QUICK, "--training", "mxfp8,MXINT8,mxfp4", "--rows", "32,5", "--json"]) == 0
    output = capsys.readouterr()
    results = json.loads(output.out)["results"]
    with_peers = [(it["format"], it["rows"]) for it in results if {"torchao", "to_mx"} < {*it}]
    assert with_peers == [("mxfp8", 32), ("mxfp4", 32)]
    assert len(results) == 6
    assert all(it["float32_error"] < 1e-5 for it in results)
    assert "x torchao" in output.err


@pytest.mark.usefixtures("_without_ggml")
def test_json_on_standard_output_in_exact_without_ggml(capsys):
    assert main([*QUICK, "--formats", "q4_0", "--rows", "2", "--precision", "exact", "--json"]) == 0
    output = capsys.readouterr()
    (result,) = json.loads(output.out)["results"]
    assert result["packmul"]["error"] < 1e-5
    assert not {"ggml", "speedup_over_ggml"} & {*result}
    assert "llama-cpp-python is not installed" in output.err


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("old")
    with pytest.raises(UnicodeEncodeError):
        options.write_whole(path, "new \ud800")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--formats", "q4k"], "q4_k"),
        (["--formats", ","], "no format"),
        (["--formats", "q4_k", "--shape", "64x96"], "blocks of 256"),
        (["--rows", "1,0"], "positive"),
        (["--rows", "many"], "positive"),
        (["--shape", "4096"], "4096x4096"),
        (["--shape", "1x256"], "at least 16"),
        (["--shape", "4096000x4096000"], "GB"),
        (["--threads", "0"], "threads"),
        (["--device", "gpu"], "cannot use the device 'gpu'"),
        (["--device", "cuda:99"], "cannot use the device 'cuda:99'"),
        (["--device", "meta"], "nothing to time"),
        (["--device", "cpu", "--sparsity"], "neither"),
        (["--precision", "quick"], "exact"),
        (["--seconds", "nan"], "seconds"),
        (["--json", "no/such/folder/results.json"], "no folder"),
        (["--json", "."], "is a folder"),
    ],
)
def test_a_bad_argument_gives_one_line(capsys, arguments, words):
    assert main([*QUICK, *arguments]) != 0
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert words in line
    assert not output.out


def test_the_command_is_declared_without_torch():
    script = "import sys, packmul.cli.bench; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_targets_prints_a_row_for_each_case(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import targets
    from target_sections import activations

    recorded = {f"model.layers.{n}.mlp.down_proj": weights.gaussian(512, 96, n) for n in range(3)}
    monkeypatch.setattr(activations, "_record", lambda name: recorded)
    flags = ["--formats", "q4_k", "--shape", "64x256", "--seconds", "0.001"]
    with torch.compiler.set_stance("force_eager"):
        assert targets.main([*flags, "--threads", "1"]) == 0
    rows = capsys.readouterr().out.split("\n\n")[2].splitlines()
    assert len(rows) == 2 + 30
    assert len({row.count("|") for row in rows}) == 1


def test_a_missed_target_is_named(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from target_sections.section import case, miss

    timings = {"packmul": Timing(5.0, 3, 0), "fast": Timing(2.0, 3, 0)}
    cell = grid.Cell("q4_k", SHAPE, 1, 1, 1, timings)
    assert miss(case(cell, "exact", "fast", 2.5)) is None
    assert miss(case(cell, "exact", "fast", None)) is None
    assert miss(case(cell, "exact", "fast", 2.4)) == (
        "MISSED exact, q4_k, 64 x 512, 1 row: 2.50 times as long, not at most 2.4"
    )
