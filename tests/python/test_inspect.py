import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import packmul
from packmul.cli.main import main

HOSTILE = "a\x1b[2J\x9b\u202e\n\t\udcff層"


@pytest.fixture
def path(tmp_path):
    weight = packmul.quantize(torch.randn(4, 256), "q4_k")
    tensors = {"w": packmul.from_blocks(weight.to_blocks(), "q4_k", (32, 32)), "b": torch.ones(32)}
    metadata = {"tokens": [str(i) for i in range(30_000)], "count": np.uint64(3), "nan": math.nan}
    path = tmp_path / "my модель.gguf"
    packmul.save(tensors, path, metadata | {"template": "x" * 100})
    return path


def inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_text(path, capsys):
    lines = [" ".join(line.split()) for line in inspect(capsys, path).splitlines()]
    assert lines[0].endswith("kB, GGUF version 3, little-endian, alignment 32")
    assert {
        'tokens [string] ["0", "1", "2", "3", "4", "5", ...] (30,000 items)',
        "count u64 3",
        f'template string "{"x" * 80}..." (100 characters)',
        "w q4_k 576 B [32, 32], stored as [4, 256]",
        "q4_k 1 1,024 576 B 4.50",
        "all 2 1,056 704 B 5.33",
    } <= set(lines)
    assert '"29999"]' in inspect(capsys, path, "--full")
    assert "tokens" not in inspect(capsys, path.parent, "--summary")


def test_json(path, capsys):
    document = json.loads(inspect(capsys, path, "--json"), parse_constant=pytest.fail)
    assert document["files"][0]["bytes"] == path.stat().st_size
    assert (len(document["metadata"]["tokens"]), document["metadata"]["nan"]) == (30_000, "NaN")
    assert document["metadata_types"]["count"] == "u64"
    assert [(it["name"], it["shape"]) for it in document["tensors"]] == [
        ("w", [32, 32]),
        ("b", [32]),
    ]
    assert document["formats"]["q4_k"]["bits_per_weight"] == 4.5
    assert document["total"]["bits_per_weight"] == 704 * 8 / 1056


def test_text_from_a_file_cannot_act_on_the_terminal(tmp_path, capsys):
    path = tmp_path / HOSTILE
    packmul.save({HOSTILE: torch.ones(0)}, path, {HOSTILE: [[HOSTILE]]})
    assert inspect(capsys, path).count(r"a\x1b[2J\x9b\u202e\n\t\udcff層") == 4
    document = inspect(capsys, path, "--json")
    assert document.strip().isprintable()
    assert json.loads(document)["metadata"] == {HOSTILE: [[HOSTILE]]}


def test_a_bad_file_is_one_line_and_a_failure(path, capsys):
    path.write_bytes(path.read_bytes()[:-1])
    assert main(["inspect", str(path), "--json"]) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert f"cannot read '{path}': the file is cut off at tensor 'b'" in error


def test_it_needs_no_pytorch_and_minds_a_closed_pipe(path):
    command = [sys.executable, "-X", "importtime", "-m", "packmul", "inspect", path, "--full"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        lines = process.stderr.read().decode().splitlines()
    assert process.returncode == 141
    assert all(line.startswith("import time:") for line in lines)
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "packmul.cli.inspect" in modules
    assert not modules & {"torch", "numpy"}
