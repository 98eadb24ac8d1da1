"""The campaign's checks, sums and pages. Nothing here depends on how fast anything is."""

import dataclasses
import importlib
import itertools
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from packmul import _native
from packmul.bench import memory
from packmul.bench.timing import Timing

LIMITS = {"read_gb_s": 10.0, "int8_gop_s": 400.0, "bf16_gop_s": 0.0, "f32_gop_s": 100.0}
QUICK = ["--shapes", "64x256", "--seconds", "0.0001", "--patience", "0.001"]
PAGE = "before\n<!-- campaign.py writes from here -->\nold\n<!-- to here -->\nafter\n"


@pytest.fixture
def campaign(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(memory, "last_level_cache_bytes", lambda: 32 << 10)
    monkeypatch.setattr(_native, "measure_limits", lambda threads: LIMITS)
    threads = torch.get_num_threads()
    yield importlib.import_module("campaign")
    torch.set_num_threads(threads)


@pytest.fixture
def measured(campaign, tmp_path):
    path = tmp_path / "results.json"
    options = ["--formats", "q4_k,fp8,sparse_int8", "--rows", "1,8,512"]
    assert campaign.main(["measure", str(path), *QUICK, *options]) == 0
    return path


def test_each_cell_has_its_peers_and_limits(campaign, measured):
    cells = campaign.load(measured)[1]
    expected = itertools.product(["q4_k", "fp8", "sparse_int8"], [1, 8, 512])
    assert [(it.format, it.rows) for it in cells] == list(expected)
    for cell in cells:
        assert cell.seconds("dense_bf16") > 0
        assert (cell.seconds("ggml") is not None) == (cell.format == "q4_k")
        assert (cell.seconds("read") is not None) == (cell.rows == 1)
        assert (cell.seconds("one_thread") is not None) == (cell.rows == 512)


def test_a_contender_cannot_pass_on_the_outputs_of_another(campaign, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(campaign.ggml.Linear, "__call__", lambda self: self.output)
    options = ["--formats", "q4_0", "--rows", "40"]
    assert campaign.main(["measure", str(tmp_path / "it.json"), *QUICK, *options]) == 1
    assert "CPU gave a wrong result" in capsys.readouterr().err


def test_the_summary_counts_leads_and_names_the_worst(campaign, measured):
    machine, (first, *_) = campaign.load(measured)

    def cell(rows, ours, theirs):
        timings = {"packmul": Timing(ours, 1, 0), "ggml CPU": Timing(theirs, 1, 0)}
        return dataclasses.replace(first, rows=rows, timings=timings)

    # The second takes more time a row, and the third less time.
    cells = [cell(1, 1.0, 8.0), cell(2, 4.0, 2.0), cell(4, 3.0, 6.0)]
    table = [" ".join(it.split()) for it in campaign.summary.overview(machine, cells, [])]
    assert "| Speed over ggml | 3 | 2 | 2.00 | 0.50 | q4_k, 64 x 256, 2 rows |" in table
    (steps,) = (line for line in table if line.startswith("| Step to"))
    assert "| 2 | | 0.61 | 0.50 |" in steps


def test_drawing_replaces_only_its_part_of_the_page(campaign, measured, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(PAGE)
    command = ["draw", str(measured), "--avx2", str(measured), "--docs", str(tmp_path)]
    assert campaign.main(command) == 0
    text = page.read_text()
    assert text.startswith("before\n")
    assert text.endswith("\nafter\n")
    assert "\nold\n" not in text
    assert "| sparse_int8 |" in text
    assert "target" not in text.lower()
    assert "ggml q4_k" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()
    assert campaign.main(command) == 0
    assert page.read_text() == text
    assert campaign.main(["draw", str(page), "--docs", str(tmp_path)]) == 1
