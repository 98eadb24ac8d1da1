"""Which tensor gets which format, against llama-quantize."""

import re
from itertools import product

import gguf
import pytest
import torch

import llama_cpp_oracle as oracle
import packmul
from packmul.calibration import save_importance
from packmul.recipe.mixtures import mixture_names

# llama-quantize makes most of these only with an importance matrix; it changes the last three.
GUIDED_NAMES = [
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s"),
    *("iq3_xxs", "iq3_xs", "iq3_s", "iq3_m", "iq4_xs", "q4_0", "q5_0"),
]
NAMES = [
    *(name for name in mixture_names() if name not in GUIDED_NAMES),
    *("q2_k", "q6_k", "iq4_xs", "iq4_nl", "q4_0", "q5_1", "q8_0", "tq2_0", "f16"),
]
# Layers, key heads (of 8), experts, row length, and whether there is a head.
MODELS = {
    "grouped": (18, 2, 0, 256, True),
    "tied": (8, 8, 0, 256, False),
    "misfit": (4, 4, 0, 96, False),
    "experts": (4, 2, 8, 256, True),
    "70b": (80, 1, 0, 256, True),
}


def ternary(*shape):
    return torch.randint(-1, 2, shape) * 0.37


def save_outline(
    path, layers, key_heads, experts, length, has_head, more_roles=(), values=torch.randn
):
    """A Llama's names and keys on tensors of two rows, which is all that a quantizer reads."""
    down = "ffn_down_exps" if experts else "ffn_down"
    roles = ("attn_q", "attn_k", "attn_v", "attn_output", down, *more_roles)
    names = [f"blk.{layer}.{role}" for layer in range(layers) for role in roles]
    names += ["token_embd", "output"] if has_head else ["token_embd"]
    tensors = {f"{name}.weight": values(2, length) for name in names}
    tensors["output_norm.weight"] = torch.randn(length)
    keys = {
        "block_count": layers,
        "context_length": 16,
        "embedding_length": length,
        "attention.head_count": 8,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "expert_count": experts,
        "expert_used_count": min(experts, 2),
    }
    metadata = {f"llama.{key}": value for key, value in keys.items()}
    packmul.save(tensors, path, {"general.architecture": "llama", **metadata})
    return tensors


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *product(("grouped", "tied", "misfit", "experts"), NAMES),
        ("70b", "q3_k_s"),
        ("70b", "q4_k_m"),
    ],
)
def test_the_same_sizes_as_llama_quantize_and_no_more_error(tmp_path, model, name):
    source, *outputs = (tmp_path / f"{whose}.gguf" for whose in ("source", "ours", "theirs"))
    values = ternary if name == "tq2_0" else torch.randn
    tensors = save_outline(source, *MODELS[model], values=values)
    packmul.convert(source, outputs[0], name, progress=False)
    oracle.quantize(source, outputs[1], gguf.LlamaFileType[f"MOSTLY_{name.upper()}"])
    ours, theirs = map(packmul.load, outputs)
    assert {n: ours.info(n).nbytes for n in ours} == {n: theirs.info(n).nbytes for n in theirs}
    assert ours.metadata == theirs.metadata
    our_error, their_error = (
        sum((file[n].float() - tensors[n]).square().sum() for n in tensors)
        for file in (ours, theirs)
    )
    assert our_error <= their_error


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *product(("tied", "grouped"), GUIDED_NAMES),
        *product(("experts",), ("iq1_s", "iq3_xxs", "iq3_m")),
        ("misfit", "iq2_s"),
    ],
)
def test_the_same_formats_as_llama_quantize_with_an_importance_matrix(
    tmp_path, capsys, model, name
):
    source, matrix, *outputs = (tmp_path / f"{n}.gguf" for n in ("in", "matrix", "ours", "theirs"))
    tensors = save_outline(source, *MODELS[model], more_roles=("ffn_gate", "ffn_up"))
    importance = {n: torch.rand(t.shape[-1]) for n, t in tensors.items() if n.startswith("blk")}
    save_importance(importance, matrix)
    packmul.convert(source, outputs[0], name, imatrix=matrix, progress=False)
    # A real run spends ten seconds on its codebooks' tables.
    file_type = gguf.LlamaFileType[f"MOSTLY_{name.upper()}"]
    oracle.quantize(source, outputs[1], file_type, importance, dry_run=True)
    theirs = dict(re.findall(r"\] (\S+) .* mib \((\w+)\)", capsys.readouterr().out.lower()))
    ours = packmul.load(outputs[0])
    assert {n: ours.info(n).format for n in ours if "norm" not in n} == theirs
    assert ours.metadata["general.file_type"] == file_type
