"""torch.compile and torch.export on whole packed models, with fallbacks as errors."""

import io

import pytest
import torch

import packmul
from accuracy import error
from older_pytorch import skip_before
from packmul import PackedTensor
from tiny_models import dense_twin, formats, inputs, output, packed

FAMILIES = ["gpt2", "t5", "bert", "vit", "whisper", "mixtral", "flux"]
# Tracing with symbols takes several times as long. Between them these have every fused operator.
DYNAMIC = ["gpt2", "mixtral"]


@pytest.fixture
def model(family, exact):
    torch.compiler.reset()
    with packmul.fallbacks("error"):
        yield packed(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_as_one_graph(family, model):
    if family in ("t5", "whisper"):
        skip_before("2.13", "cannot trace the deepcopy in transformers' cache")
    is_dynamic = family in DYNAMIC
    compiled = torch.compile(model, fullgraph=True, dynamic=is_dynamic, backend="aot_eager")
    dense = dense_twin(model)
    assert error(output(compiled, family), output(dense, family)) < 1e-5
    if is_dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = output(compiled, family, batch=3, length=9)
        assert error(actual, output(dense, family, batch=3, length=9)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_program_is_saved_packed(family, model):
    file, given = io.BytesIO(), inputs(family) | {"return_dict": False}
    if hasattr(model.config, "use_cache"):
        given["use_cache"] = False
    with torch.no_grad():
        torch.export.save(torch.export.export(model, (), given), file)
        program = torch.export.load(file)
        actual = program.module()(**given)[0]
    weights = program.state_dict.items()
    assert {k: w.format for k, w in weights if isinstance(w, PackedTensor)} == formats(model)
    assert error(actual, output(dense_twin(model), family)) < 1e-5
