"""from_pretrained of a GGUF, judged by transformers, the original model and llama.cpp."""

import llama_cpp
import pytest
import torch

import packmul
from gguf_models import CASES, TOKENS, build, error, outputs, write_case

pytestmark = pytest.mark.usefixtures("exact")


def load(path, *arguments, **options):
    return packmul.from_pretrained(path, *arguments, progress=False, **options)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tiny model.gguf"


@pytest.mark.parametrize("case", CASES)
def test_runs_fused_and_equals_the_original(case, file, forbid_dequantize):
    original = build(case)
    model = load(write_case(file, case, original))
    assert type(model).__name__ == type(original).__name__.replace("Mistral", "Llama")
    assert not model.training
    assert len(list(model.parameters())) == len(list(original.parameters()))
    assert sum(parameter.nbytes for parameter in model.parameters()) < file.stat().st_size
    forbid_dequantize()
    assert error(outputs(model), outputs(original)) < 2e-5


# transformers refuses the other cases, or drops a key or a tensor that changes their logits.
@pytest.mark.parametrize(
    "case", ["llama", "llama-tied", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2"]
)
def test_equals_transformers_own_load(case, file):
    model = load(write_case(file, case, format="q4_1"))
    reference = type(model).from_pretrained(file.parent, gguf_file=file.name)
    assert error(outputs(model), outputs(reference)) < 2e-5


@pytest.mark.parametrize("case", [case for case in CASES if "t5" not in case])
def test_equals_llama_cpp(case, file):
    model = load(write_case(file, case, format="f32"))
    peer = llama_cpp.Llama(
        str(file), n_ctx=32, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(TOKENS[0].tolist())
    expected = torch.from_numpy(peer.scores[: TOKENS.shape[1]].copy())
    peer.close()
    # Its cache of keys and values is float16.
    assert error(outputs(model)[0], expected) < 5e-3
