"""`packmul compare`, on files that the gguf and safetensors packages wrote."""

import json
import math
import sys
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gguf_models
from packmul.checkpoints import Checkpoint
from packmul.cli.main import main
from packmul.converter import source


@pytest.fixture
def compare(capsys):
    """Runs the command and returns its status, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        return main(["compare", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def report(compare):
    def run(*arguments):
        status, output, errors = compare(*arguments, "--json")
        assert status == 0, errors
        return json.loads(output, parse_constant=pytest.fail)

    return run


@pytest.fixture
def files(tmp_path):
    """Writes A as safetensors and B as a GGUF."""

    def write(a, b, **options):
        save_file({name: value.clone() for name, value in a.items()}, tmp_path / "a ü.safetensors")
        return tmp_path / "a ü.safetensors", gguf_models.write(
            tmp_path / "b.gguf", "x", b, **options
        )

    return write


def errors(report):
    return {tensor["name"]: tensor["error"] for tensor in report["tensors"]}


def decoded(values, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return gguf.dequantize(gguf.quantize(values.numpy(), kind), kind).astype(np.float64)


def test_errors_come_worst_first(files, report, compare):
    formats = {"fine": "q8_0", "same": "f32", "coarse": "q4_0", "middle": "q5_1"}
    a = {name: torch.randn(3, 50, 256) for name in formats}
    paths = files(a, {name: (a[name], format) for name, format in formats.items()})
    result = report(*paths)
    assert result["version"] == 1
    assert list(errors(result)) == ["coarse", "middle", "fine", "same"]
    squares = 0
    for tensor in result["tensors"]:
        values = a[tensor["name"]]
        difference = decoded(values, tensor["format_b"]) - values.numpy()
        assert tensor["error"] == pytest.approx(np.linalg.norm(difference) / values.double().norm())
        assert tensor["max_difference"] == pytest.approx(abs(difference).max())
        squares += (difference**2).sum()
    assert result["error"] == pytest.approx(squares**0.5 / torch.cat([*a.values()]).double().norm())
    table = compare(*paths, "--top", 2)[1]
    assert f"{100 * errors(result)['coarse']:.3g}%" in table
    assert table.index("coarse") < table.index("middle")
    assert "fine" not in table


@pytest.mark.parametrize("case", ["llama-biases", "llama3", "qwen3", "gemma2", "gpt2", "flan-t5"])
def test_a_file_for_llama_cpp_equals_the_model_it_came_from(case, tmp_path, report):
    model = gguf_models.build(case)
    model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    path = gguf_models.write_case(tmp_path / "model.gguf", case, model)
    for result in (report(tmp_path / "model", path), report(path, tmp_path / "model")):
        assert set(errors(result)) == {tensor.name for tensor in gguf.GGUFReader(path).tensors}
        assert max(errors(result).values()) < 1e-6
        assert result["only_in_a"] == result["only_in_b"] == []


def test_a_tied_head_that_the_file_holds_twice(tmp_path, report):
    model = gguf_models.build("llama-tied")
    model.save_pretrained(tmp_path)
    head = {"output.weight": 1.5 * model.lm_head.weight}
    path = gguf_models.write_case(tmp_path / "model.gguf", "llama-tied", model, tensors=head)
    found = errors(report(tmp_path / "model.safetensors", path))
    assert found.pop("output.weight") == pytest.approx(0.5, rel=0.01)
    assert set(found.values()) == {0}


def test_an_image_model_is_read_in_slabs(files, report, monkeypatch):
    values = torch.randn(64, 20, 3, 3)
    keys = {"comfy.gguf.orig_shape.conv.weight": list(values.shape)}
    a, b = {"model.diffusion_model.conv.weight": values}, {"conv.weight": values.view(-1, 256)}
    paths, counts, read_rows = files(a, b, keys=keys), [], Checkpoint.read_rows

    def record(self, name, start, stop):
        counts.append(stop - start)
        return read_rows(self, name, start, stop)

    monkeypatch.setattr(source, "SLAB_VALUES", 1000)
    monkeypatch.setattr(Checkpoint, "read_rows", record)
    (tensor,) = report(*paths)["tensors"]
    difference = decoded(values.view(-1, 256), "q8_0") - values.view(-1, 256).numpy()
    assert tensor["shape"] == [64, 20, 3, 3]
    assert tensor["error"] == pytest.approx(np.linalg.norm(difference) / values.double().norm())
    assert (sum(counts), max(counts)) == (45, 3)


def test_scales_are_applied_but_a_parameter_of_that_name_is_not(files, report):
    values, factors = torch.randn(2, 8, 32), torch.tensor([4.0, 0.25])
    a = {"one.weight": 8 * values, "each.weight": factors.view(2, 1, 1) * values}
    own = {"own.weight": values, "own.scale": torch.tensor([3.0])}
    b = {"one.weight": values, "one.scale": torch.tensor([8.0])}
    b |= {"each.weight": values, "each.scale": factors}
    result = report(*files(a | own, b | own))
    assert set(errors(result)) == set(a | own)
    assert max(errors(result).values()) < 0.01
    assert result["only_in_b"] == []


def test_tensors_without_a_counterpart(files, report, compare):
    one = torch.ones(4, 32)
    a = {"both": one, "mine": one, "turned": one, "ones": one[None]}
    paths = files(a, {"both": one, "yours": one, "turned": one.t(), "ones": one})
    result = report(*paths)
    assert set(errors(result)) == {"both", "ones"}
    assert (result["only_in_a"], result["only_in_b"]) == (["mine"], ["yours"])
    assert result["different_shapes"] == [
        {"name": "turned", "shape_a": [4, 32], "shape_b": [32, 4]}
    ]
    status, output, message = compare(*paths, "--max-error", 1)
    assert "Only in A (1):\n  mine\n" in output
    assert "turned: [4, 32] in A, [32, 4] in B" in output
    assert status == 1
    assert "without a counterpart: 3" in message


def test_zeros_nan_and_inf(files, report, compare, tmp_path):
    pairs = {
        "zeros": ([0, 0], [0, 0]),
        "large": ([3e38, 0], [-3e38, 0]),
        "from zeros": ([0, 0], [1, 0]),
        "same mask": ([-math.inf, math.nan, 2], [-math.inf, math.nan, 3]),
        "broken": ([1, 2], [1, math.nan]),
        "empty": ([], []),
    }
    paths = files(*({name: torch.Tensor(pair[i]) for name, pair in pairs.items()} for i in (0, 1)))
    result = report(*paths, "--plot", tmp_path / "errors.png")
    expected = [("broken", None), ("from zeros", None), ("large", 2), ("same mask", 0.5)]
    assert list(errors(result).items()) == [*expected, ("empty", 0), ("zeros", 0)]
    notes = [tensor["note"] for tensor in result["tensors"][:2]]
    assert notes == ["NaN or Inf: 0 in A, 1 in B", "all zero in A"]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert "above 3: 2;" in compare(*paths, "--max-error", 3)[2]


def test_the_limit_sets_the_status(files, compare):
    tensors = {"weight": torch.randn(8, 64)}
    a, b = files(tensors, tensors)
    cases = [(a, b, 0.1), (a, b, 0.001), (b, b, 0), (a, b, "nan")]
    assert [compare(x, y, "--max-error", limit)[0] for x, y, limit in cases] == [0, 1, 0, 2]


@pytest.mark.filterwarnings("error")
def test_names_stay_text(files, compare, tmp_path):
    names = ["\x1b[2J\nnext", r"$\frac{$", "<b>&权重"]
    tensors = {name: torch.randn(8, 32) for name in names}
    status, output, _ = compare(
        *files(tensors | {"only\x07": torch.ones(1)}, tensors), "--plot", tmp_path / "errors.svg"
    )
    assert status == 0
    assert all(name in output for name in [r"\x1b[2J\nnext", r"only\x07", *names[1:]])
    assert r"$\frac{$" in (tmp_path / "errors.svg").read_text()
    assert ElementTree.parse(tmp_path / "errors.svg").getroot().tag.endswith("svg")


def test_failures_take_one_line(files, compare, tmp_path, monkeypatch):
    a, b = files({"x": torch.ones(64)}, {"y": torch.ones(64)})
    (tmp_path / "cut.gguf").write_bytes(b.read_bytes()[:-100])
    llama = gguf_models.write(tmp_path / "l.gguf", "llama", {"token_embd.weight": torch.ones(2)})
    (tmp_path / "empty").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    failures = {
        "no tensor name in common": (a, b),
        "no such file": (a, tmp_path / "absent.gguf"),
        "cut.gguf": (b, tmp_path / "cut.gguf"),
        "no config.json": (a, llama),
        "with --file-b": (a, tmp_path / "empty"),
        "must end in .png": (a, a, "--plot", a),
        "writable folder": (a, a, "--plot", tmp_path / "absent" / "errors.png"),
        "pip install -U matplotlib": (a, a, "--plot", tmp_path / "errors.png"),
    }
    for cause, arguments in failures.items():
        status, output, message = compare(*arguments)
        assert (status, output, message.count("\n")) == (1, "", 1)
        assert cause in message
