"""examples/finetune_lora.py on a tiny model, whose weights are too small to show in memory."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import llama_cpp_oracle
import packmul

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune_lora.py")


def test_the_loss_falls_and_the_adapter_loads(tmp_path, monkeypatch, capsys):
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    llama_cpp_oracle.save_llama(folder)
    llama_cpp_oracle.byte_level_tokenizer(use_regex=True).save_pretrained(folder)
    # A new process for each run would import PyTorch twice more.
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    options = ["--steps", "12", "--rate", "0.01", "--compare", "--bake", "--output", str(adapter)]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--model", str(folder), *options])
    runpy.run_path(EXAMPLE, run_name="__main__")

    printed = capsys.readouterr().out
    rows = re.findall(r"^(\w+) +([\d.]+) -> ([\d.]+) .* \d+ MB", printed, re.MULTILINE)
    assert [format for format, _, _ in rows] == ["q4_0", "float32"]
    assert all(float(after) < float(before) - 0.1 for _, before, after in rows)
    assert re.search(r"peak memory is \d+% of float32's", printed)
    assert int(re.search(r"bake_lora\(model, None\) keeps (\d+)% of the gain", printed)[1]) >= 90

    model = packmul.from_pretrained(folder, "q4_0", progress=False)
    tokenizer = packmul.load_tokenizer(folder)
    tokens = runpy.run_path(EXAMPLE)["text_windows"](tokenizer, 64, 16)[:, 0]
    with torch.no_grad():
        before = model(tokens, labels=tokens).loss
        packmul.add_lora(model, adapter)
        assert model(tokens, labels=tokens).loss < before - 0.1
