"""Pruning whole models, and the benchmark and example for it."""

import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import packmul
from accuracy import error
from packmul.cli.main import main
from tiny_models import build, dense_twin, formats, output


def zeros(weight):
    return (weight.dequantize() == 0).float().mean().item()


@pytest.mark.parametrize("family", ["bert", "gpt2", "mixtral"])
def test_a_pruned_model_runs_fused_and_saves(family, exact, tmp_path):
    model = build(family)
    report = packmul.quantize_model(model, "sparse_int8", sparsity=0.8, progress=False)
    assert set(formats(model).values()) == {"int8", "sparse_int8"}
    embedding = model.get_input_embeddings().weight
    assert (embedding.format, zeros(embedding) < 0.1) == ("int8", True)
    assert "an embedding" in str(report)
    with packmul.fallbacks("error"):
        actual = output(model, family)
    assert error(actual, output(dense_twin(model), family)) < 1e-5

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert formats(loaded) == formats(model)
    assert torch.equal(output(loaded, family), actual)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(256, 384), nn.Linear(384, 384), nn.Linear(384, 256))


def test_options_reach_the_layers_that_they_name(model):
    original, importance = copy.deepcopy(model), torch.rand(256)
    options = {"block": (8, 1), "sparsity": 0.8}
    packmul.quantize_model(
        model,
        "int8",
        pure=True,
        layer_formats={"2": "int8"},
        importance={"0": importance},
        **options,
    )
    first = packmul.sparsify(original[0].weight, importance=importance, **options)
    assert torch.equal(model[0].weight.to_blocks(), first.to_blocks())
    second = packmul.sparsify(original[1].weight, **options)
    assert torch.equal(model[1].weight.to_blocks(), second.to_blocks())
    assert zeros(model[2].weight) < 0.05


def test_zeros_that_are_there_are_kept_and_too_few_are_reported(model):
    model[0].weight.data[:, 32:] = 0
    report = packmul.quantize_model(model, "sparse_int8", pure=True)
    assert [it.format for it in report] == ["sparse_int8", "int8", "int8"]
    assert report["1"].reason == "too few zeros for skipping them to pay"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "q8_0"}, "pruning needs the format sparse_int8"),
        ({"sparsity": 2}, "share from 0 to 1"),
        ({"importance": {"9": torch.ones(256)}}, "the model has no '9'"),
        ({"importance": {"1": torch.ones(256)}}, "cannot pack 1.weight.*384 columns"),
    ],
)
def test_bad_options_change_nothing(model, options, message):
    with pytest.raises(packmul.Error, match=message):
        packmul.quantize_model(model, **{"format": "sparse_int8", "sparsity": 0.5} | options)
    assert not formats(model)


def test_the_benchmark_has_every_peer(capsys):
    command = "bench --sparsity 0,0.9 --rows 1,40 --shape 1024x1024 --seconds 0.001 --json"
    assert main(command.split()) == 0
    cells = json.loads(capsys.readouterr().out)["results"]
    assert [it["format"] for it in cells] == ["int8", "int8", "sparse_int8", "sparse_int8"]
    assert set(cells[1]["dense"]) == {
        "fbgemm",
        "fbgemm dynamic",
        "oneDNN",
        "_int_mm",
        "int8pack_mm",
    }
    assert all(it["fbgemm_sparse"]["seconds"] > 0 for it in cells)


def test_the_example_shows_quality_falling(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--sparsities", "0.3", "0.8", "--batches", "2"])
    runpy.run_path(Path(__file__).parents[2] / "examples/prune_encoder.py", run_name="__main__")
    cosines = {
        line[:16].strip(): float(line.split()[-2])
        for line in capsys.readouterr().out.splitlines()[2:]
    }
    assert cosines["int8"] > 0.99
    assert cosines["30% calibrated"] > cosines["30% by weights"] > cosines["80% by weights"]
