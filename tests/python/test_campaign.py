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
    cells = campaign.Results.load(measured).cells
    expected = itertools.product(["q4_k", "fp8", "sparse_int8"], [1, 8, 512])
    assert [(it.format, it.rows) for it in cells] == list(expected)
    for cell in cells:
        assert cell.dense_bf16 > 0
        assert (cell.ggml is not None) == (cell.format == "q4_k")
        assert (cell.read is not None) == (cell.rows == 1)
        assert (cell.one_thread is not None) == (cell.rows == 512)


def test_a_contender_cannot_pass_on_the_outputs_of_another(campaign, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(campaign.ggml.Linear, "__call__", lambda self: self.output)
    options = ["--formats", "q4_0", "--rows", "40"]
    assert campaign.main(["measure", str(tmp_path / "it.json"), *QUICK, *options]) == 1
    assert "CPU gave a wrong result" in capsys.readouterr().err


def test_the_summary_counts_misses_and_names_the_worst(campaign, measured):
    results = campaign.Results.load(measured)
    first = dataclasses.replace(results.cells[0], packmul=1.0, ggml=8.0)
    results.cells = [
        first,
        dataclasses.replace(first, rows=2, packmul=4.0, ggml=2.0),  # more time a row
        dataclasses.replace(first, rows=4, packmul=3.0, ggml=6.0),  # less time
    ]
    table = campaign.summary.targets_table(results, None)
    assert "| Speed over ggml | 1.00 | 2 of 3 | 2.00 | 0.50 | q4_k, 64 x 256, 2 rows |" in table
    (cliffs,) = (line for line in table if line.startswith("| No cliff"))
    assert "| 0 of 2 | 0.61 | 0.50 |" in cliffs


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
    assert "ggml q4_k" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()
    assert campaign.main(command) == 0
    assert page.read_text() == text
    assert campaign.main(["draw", str(page), "--docs", str(tmp_path)]) == 1
