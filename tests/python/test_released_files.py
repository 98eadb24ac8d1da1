"""What a release has stored opens with the values that it recorded.

`released` has a folder for each release's commit. Never write those files again.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import packmul
import packmul.compat

FOLDER = Path(__file__).parent / "released/6b917d4"
VALUES = load_file(FOLDER / "values.safetensors")
OF_COMPAT = {"ggml", "wrapper", "post_quant"}
WEIGHTS = VALUES.keys() - OF_COMPAT - {"logits"}


def assert_recorded(tensors, names):
    assert set(tensors) == names
    for name, tensor in tensors.items():
        assert type(tensor) is not torch.Tensor, name
        values = tensor.to_original_precision() if name == "post_quant" else tensor.dequantize()
        torch.testing.assert_close(values, VALUES[name], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("name", "names"), [("weights.pt", WEIGHTS), ("compat.pt", OF_COMPAT)])
def test_pickles(name, names):
    assert_recorded(torch.load(FOLDER / name, weights_only=True), names)


@pytest.mark.parametrize(
    ("name", "names"),
    [("weights.safetensors", WEIGHTS), ("split-00002-of-00003.gguf", {"q4_k", "q6_k", "q8_0"})],
)
def test_files(name, names):
    with packmul.load(FOLDER / name) as tensors:
        assert_recorded(tensors, names)


def test_a_gguf_with_a_scale_and_a_transposed_weight():
    with packmul.load(FOLDER / "weights.gguf") as file:
        tensors = dict(file)
    tensors["scaled.weight"] = tensors["scaled.weight"].scaled(tensors.pop("scaled.scale"))
    assert_recorded(tensors, {"q4_k", "iq2_s", "nvfp4", "scaled.weight", "transposed"})


def test_a_model(exact):
    model = packmul.from_pretrained(FOLDER / "model", progress=False)
    assert isinstance(model.lm_head.weight, packmul.PackedTensor)
    torch.testing.assert_close(model(torch.arange(8)[None]).logits, VALUES["logits"])
