"""The sparse layers through state dicts, pickles and TorchScript."""

import copy
import io
import pickle
import zipfile

import pytest
import torch
from torch import nn
from torch.ao.nn.quantized import DeQuantize, Quantize
from torch.testing import assert_close

import packmul
from packmul.compat import sparse
from sparse_layers import (
    ORIGINALS,
    assert_same,
    both_kinds,
    both_schemes,
    engine,
    input_for,
    layer_of,
    random_layer,
    random_weight,
    without_deprecations,
)

pytestmark = without_deprecations
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)

PARAMS = "_packed_params._packed_params"


def through_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def mixed_model():
    return nn.Sequential(
        Quantize(0.03, 128, torch.quint8),
        random_layer(sparse.Linear),
        layer_of(sparse.Linear, random_weight(24, 40, zeros=0, per_row=False)),
        DeQuantize(),
        layer_of(sparse.dynamic.Linear, random_weight(16, 24, (8, 1)), torch.randn(16), (8, 1)),
    )


@both_kinds
@both_schemes
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_state_dict_loads_under_a_prefix(kind, per_row, has_bias):
    weight, x = random_weight(block=(8, 1), per_row=per_row), input_for(kind)
    layer = layer_of(kind, weight, torch.randn(40) if has_bias else None, (8, 1))
    state = through_file(nn.ModuleDict({"a": nn.Sequential(layer)}).state_dict())
    keys, loaded = list(state), kind(64, 40, 1, 4)
    nn.ModuleDict({"a": nn.Sequential(loaded)}).load_state_dict(state, strict=True)
    assert list(state) == keys
    if has_bias:
        state[f"a.0.{PARAMS}"][1].zero_()
    assert_same((loaded(x), loaded._weight_bias()), (layer(x), layer._weight_bias()))


@both_kinds
@both_schemes
@pytest.mark.parametrize("op_type", [None, "sparse", "sparse_dynamic"])
def test_pytorchs_state_dict_loads_and_equals_ours(kind, per_row, op_type):
    (original, name), x = ORIGINALS[kind], input_for(kind)
    with engine(name):
        theirs = layer_of(original, random_weight(per_row=per_row), torch.randn(40))
        expected, written = theirs(x), theirs.state_dict()
    state = through_file(written)
    state.pop("op_type", None)
    ours = kind(64, 40, 1, 4)
    ours.load_state_dict(state | ({"op_type": op_type} if op_type else {}))
    assert_close(ours(x).dequantize(), expected.dequantize(), rtol=1e-5, atol=1e-5)
    assert_same(ours.state_dict(), written)
    assert ours.state_dict()._metadata == written._metadata


def test_pytorchs_class_loads_ours_once_it_has_an_op_type():
    ours, x = random_layer(sparse.Linear), input_for(sparse.Linear)
    original, name = ORIGINALS[sparse.Linear]
    with engine(name):
        theirs = original(64, 40, 1, 4)
        theirs.load_state_dict(ours.state_dict() | {"op_type": "sparse"})
        assert_same(theirs(x), ours(x))


@pytest.mark.parametrize("key", ["scale", "zero_point", "_packed_params.dtype", PARAMS])
def test_missing_and_unexpected_keys(key):
    state = nn.Sequential(random_layer(sparse.Linear)).state_dict()
    state[f"0.{key}s"] = state.pop(f"0.{key}")
    model = nn.Sequential(sparse.Linear(64, 40, 1, 4))
    assert tuple(model.load_state_dict(state, strict=False)) == ([f"0.{key}"], [f"0.{key}s"])
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)


def test_a_hook_may_rename_keys():
    def rename(module, state, *_):
        state["scale"] = state.pop("step")

    layer, state = sparse.Linear(64, 40, 1, 4), random_layer(sparse.Linear).state_dict()
    state["step"] = state.pop("scale")
    layer.register_load_state_dict_pre_hook(rename)
    layer.load_state_dict(state)
    assert layer.scale == 0.25


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("scale", lambda _: torch.tensor(-1.0), "positive"),
        ("scale", lambda _: torch.ones(2), "positive"),
        ("scale", lambda _: None, "positive"),
        ("zero_point", lambda _: torch.tensor(256), "0 to 255"),
        ("zero_point", lambda _: torch.tensor(0.5), "0 to 255"),
        ("_packed_params.dtype", lambda _: torch.float16, "qint8"),
        (PARAMS, lambda _: None, "two block sizes"),
        (PARAMS, lambda entry: entry[:2], "two block sizes"),
        (PARAMS, lambda entry: (entry[0].dequantize(), *entry[1:]), "qint8"),
        (PARAMS, lambda entry: (random_weight(40, 32), *entry[1:]), r"\[40, 32\].*\[40, 64\]"),
        (PARAMS, lambda entry: (entry[0], entry[1][1:], 1, 4), "bias"),
        (PARAMS, lambda entry: (*entry[:3], 0), "col_block_size"),
    ],
)
def test_a_damaged_entry_is_named_and_changes_nothing(key, damage, message):
    state = nn.Sequential(random_layer(sparse.Linear)).state_dict()
    state[f"0.{key}"] = damage(state[f"0.{key}"])
    model = nn.Sequential(sparse.Linear(64, 40, 1, 4))
    before = model.state_dict()
    with pytest.raises(packmul.Error, match=f"'0.{key}'.*{message}"):
        model.load_state_dict(state)
    assert_same(model.state_dict(), before)


def test_another_kind_or_version_is_refused():
    layer = random_layer(sparse.dynamic.Linear)
    state = layer.state_dict()
    with pytest.raises(packmul.Error, match="op_type"):
        layer.load_state_dict(state | {"op_type": "dense"})
    state._metadata[""]["version"] = 2
    with pytest.raises(packmul.Error, match="version 2"):
        layer.load_state_dict(state)
    (_, *stored), *rest = layer._packed_params.__getstate__()
    with pytest.raises(packmul.Error, match=r"version 2.*Upgrade"):
        sparse.LinearPackedParams().__setstate__(((2, *stored), *rest))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_file(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies_are_equal_and_independent(duplicate):
    model, x = mixed_model().eval(), torch.randn(5, 64)
    expected, other = model(x), duplicate(model)
    assert_same((other(x), other.state_dict()), (expected, model.state_dict()))
    assert not any(module.training for module in other.modules())
    other.load_state_dict(mixed_model().state_dict())
    assert_same(model(x), expected)


@needs_torchscript
def test_a_scripted_model_loads_in_a_new_process(tmp_path, run_python):
    model, x = mixed_model(), torch.randn(2, 3, 64)
    expected, scripted = model(x), torch.jit.script(model)
    assert_same((scripted(x), model(x)), (expected, expected))
    torch.jit.save(scripted, tmp_path / "model.pt")
    torch.save((x, expected), tmp_path / "data.pt")
    code = f"""
        import packmul.compat.sparse, torch

        x, expected = torch.load({str(tmp_path / "data.pt")!r})
        model = torch.jit.load({str(tmp_path / "model.pt")!r})
        print([torch.equal(model(x), expected) for _ in range(4)])
    """
    assert run_python(code) == str([True] * 4)


@needs_torchscript
@both_kinds
@both_schemes
def test_a_scripted_layer_saves_public_bytes_and_keeps_its_methods(kind, per_row):
    layer, x, file = random_layer(kind, per_row), input_for(kind), io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    with zipfile.ZipFile(file) as archive:
        records = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    assert len(records) == 3  # with the scales and the bias
    assert layer._packed_params._weight.to_blocks().numpy().tobytes() in records
    file.seek(0)
    loaded = torch.jit.load(file)
    assert_same(loaded._packed_params._weight_bias(), layer._weight_bias())
    assert_same((loaded(x), copy.deepcopy(loaded)(x)), (layer(x), layer(x)))
    arguments = random_weight(), None, 8, 1
    loaded._packed_params.set_weight_bias(*arguments)
    layer.set_weight_bias(*arguments)
    assert_same((loaded(x), loaded._packed_params._weight_bias()), (layer(x), arguments))
    with pytest.raises(RuntimeError, match="the input must be"):
        loaded(torch.ones(2, 64).long())


@needs_torchscript
@pytest.mark.filterwarnings("ignore:Converting a tensor")  # in PyTorch's Quantize
def test_a_traced_model_follows_its_input():
    model, x = mixed_model(), 3 * torch.rand(7, 64)
    assert_same(torch.jit.trace(model, torch.randn(2, 64))(x), model(x))
