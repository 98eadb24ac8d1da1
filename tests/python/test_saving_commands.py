"""`inspect`, `compare` and `convert` on packmul's own safetensors files."""

import json

import pytest
import torch

import packmul
from packmul.cli.main import main
from saved_models import assert_same_tensors, gpt2, llama

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ("rows", "transposed", "scaled", "changed")
    rows, transposed, scaled, changed = (
        packmul.quantize(torch.randn(64, 64), "q4_0") for _ in names
    )
    changed += 0.25
    weights = rows, transposed.t(), scaled.scaled(3), changed
    tensors = {f"{name}.weight": weight for name, weight in zip(names, weights, strict=True)}
    tensors |= {"tied\x1b.weight": rows, "bias": torch.randn(64)}
    packmul.save(tensors, "packed.safetensors", {"note": "mine", "more": {"a": None}})
    return tensors


def run(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments)]) == 0
    return capsys.readouterr().out


def dense(tensors):
    return {
        k: v.dequantize() if isinstance(v, packmul.PackedTensor) else v for k, v in tensors.items()
    }


def test_inspect(tensors, capsys):
    lines = {
        " ".join(it.split()) for it in run(capsys, "inspect", "packed.safetensors").split("\n")
    }
    assert {
        'note string "mine"',
        "transposed.weight q4_0 2.3 kB [64, 64]",
        r"tied\x1b.weight q4_0 2.3 kB [64, 64], tied to rows.weight",
        "bias f32 256 B [64]",
    } <= lines
    document = json.loads(run(capsys, "inspect", ".", "--json"))
    assert document["metadata"] == {"note": "mine", "more": {"a": None}}
    untied = [it for name, it in tensors.items() if "tied" not in name]
    assert document["total"]["bytes"] == sum(it.nbytes for it in untied)


def test_inspect_needs_no_pytorch(tensors, run_python):
    printed = run_python("""
        import sys
        from packmul.cli.main import main
        main(["inspect", "packed.safetensors", "--summary"])
        print("torch" in sys.modules)
    """)
    assert ("q4_0" in printed, printed.split()[-1]) == (True, "False")


@pytest.mark.parametrize("file", ["packed.safetensors", "packed.gguf"])
def test_compare_sees_the_values(file, tensors, capsys):
    if file.endswith(".gguf"):
        del tensors["changed.weight"]
        tensors["both.weight"] = tensors["transposed.weight"].scaled(2)
        packmul.save(tensors, file)
    packmul.save(dense(tensors), "dense.safetensors")
    output = run(capsys, "compare", "dense.safetensors", file, "--json", "--max-error", "1e-6")
    formats = {it["name"]: it["format_b"] for it in json.loads(output)["tensors"]}
    assert formats == dict.fromkeys(tensors, "q4_0") | {"bias": "f32"}


def test_convert_keeps_blocks_where_it_can_and_else_starts_from_the_values(tensors):
    report = packmul.convert("packed.safetensors", "out.gguf", "q4_0", pure=True, progress=False)
    assert "(1 q4_0) adds to their error" in report.notes[0]
    expected = {name: packmul.quantize(it, "q4_0") for name, it in tensors.items() if it.ndim == 2}
    kept = {it: tensors[it] for it in tensors.keys() - {"scaled.weight", "changed.weight"}}
    assert_same_tensors(packmul.load("out.gguf"), expected | kept)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_saved_model_compares_with_llama_cpps_layout(make, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("packmul.converter.inputs.describe_vocabulary", lambda *arguments: None)
    model, file = make(), tmp_path / "out.gguf"
    packmul.quantize_model(model, "q8_0", progress=False)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    report = packmul.convert(tmp_path / "saved", file, "q8_0", progress=False)
    assert (report.layout, report.notes) == ("llama.cpp", ())
    run(capsys, "compare", tmp_path / "saved", file, "--max-error", "0")
    again = make()
    packmul.load_into(again, file, progress=False)
    assert_same_tensors(dense(again.state_dict()), dense(model.state_dict()))


def test_convert_does_not_open_the_whole_file_for_each_weight(tmp_path, monkeypatch):
    weights = {f"{n}.weight": packmul.quantize(torch.randn(4, 64), "q4_0") for n in range(5)}
    packmul.save(weights, tmp_path / "in.safetensors")
    monkeypatch.setattr("safetensors.safe_open", lambda *_, **__: pytest.fail("it was opened"))
    packmul.convert(tmp_path / "in.safetensors", tmp_path / "out.gguf", "q4_0", progress=False)
    with packmul.load(tmp_path / "out.gguf") as converted:
        for name, weight in weights.items():
            assert torch.equal(converted[name].to_blocks(), weight.to_blocks())
