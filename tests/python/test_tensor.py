"""A packed tensor's views, copies, writes and life in a module, against the dense tensor."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from packmul import PackedTensor


@pytest.fixture
def weight():
    return packmul.quantize(torch.randn(48, 512), "q4_k")


def packed_layer(format="q4_k"):
    layer = nn.Linear(512, 48)
    layer.weight = nn.Parameter(packmul.quantize(layer.weight, format), requires_grad=False)
    return layer


def assert_packed_as(packed, dense):
    assert type(packed) is PackedTensor
    assert (packed.shape, packed.dtype) == (dense.shape, dense.dtype)
    assert torch.equal(packed.dequantize(), dense)


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def test_describes_itself(weight):
    assert (weight.format, weight.nbytes) == ("q4_k", 48 * 2 * 144)
    assert (weight.shape, weight.ndim, weight.device) == (weight.size(), 2, torch.device("cpu"))
    assert f"{weight}" == "PackedTensor(format='q4_k', shape=[48, 512], dtype=torch.float32)"


def test_what_needs_no_tensor_does_not_import_torch(run_python):
    code = """
        import sys, packmul
        with packmul.precision("exact"):
            assert packmul.format_info(packmul.formats()[0]).bits > 0
            assert packmul.backend() in packmul.backends() and packmul.__version__
        print("torch" in sys.modules)
    """
    assert run_python(code) == "False"


# Views and other reads

VIEWS = {
    "detach": lambda w: w.detach(),
    "data": lambda w: w.data,
    "t": lambda w: w.t(),
    "T twice": lambda w: w.T.T,
    "rows": lambda w: w[5:38],
    "columns": lambda w: w[:, 256:],
    "columns within blocks": lambda w: w[3:9, 250:301],
    "transposed slice": lambda w: w.t()[300:400, 7:],
    "row": lambda w: w[-1],
    "column": lambda w: w[2:, 300],
    "element": lambda w: w[20, 300],
    "steps": lambda w: w[1::3, ::5],
    "empty": lambda w: w[48:],
    "chunk": lambda w: w.chunk(3)[1],
    "split": lambda w: w.split([256, 128, 128], dim=1)[2],
    "stack": lambda w: w.reshape(4, 12, 512)[1:3],
    "heads": lambda w: w[1:].view(47, 8, 64).permute(1, 0, 2),
    "flatten": lambda w: w.flatten(),
    "expand": lambda w: w[7].expand(3, 512),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_stay_packed(weight, view, grad_mode):
    with grad_mode():
        assert_packed_as(VIEWS[view](weight), VIEWS[view](weight.dequantize()))


def test_a_weight_made_in_inference_mode_works_outside(exact):
    with torch.inference_mode():
        weight = packmul.quantize(torch.randn(48, 512), "q4_k")
    x = torch.randn(512, requires_grad=True)
    F.linear(x, weight[1:]).sum().backward()
    assert_close(x.grad, weight.dequantize()[1:].sum(0))


def test_a_view_outlives_its_base():
    weight = packmul.quantize(torch.randn(1024, 1024), "f16")  # large enough to be unmapped
    view, dense = weight[1000:], weight.dequantize()[1000:]
    del weight
    gc.collect()
    assert_packed_as(view, dense)


READS = {
    "arithmetic": lambda w: 2 * w + 1,
    "where": lambda w: torch.where(w > 0, w, 0.0),
    "reduction": lambda w: w.t().amax(0),
    "cat": lambda w: torch.cat([w, torch.ones(3, 512)]),
    "index": lambda w: w[:, torch.tensor([3, 3, 0])],
    "double": lambda w: w.double(),
    "contiguous": lambda w: w.t().contiguous(),
    "source of a copy": lambda w: torch.empty(48, 512).copy_(w),
    "layer_norm": lambda w: F.layer_norm(w, [512], w[0], w[1]),
    "tolist": lambda w: torch.tensor(w[:2].tolist()),
    "numpy": lambda w: torch.tensor(np.asarray(w)),
}


@pytest.mark.parametrize("read", READS)
def test_other_operators_read_the_values(weight, read, grad_mode):
    with grad_mode():
        result = READS[read](weight)
    assert type(result) is torch.Tensor
    assert torch.equal(result, READS[read](weight.dequantize()))


# Copies

COPIES = {
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("make_copy", COPIES)
def test_every_view_can_be_copied(weight, make_copy):
    weight = weight.half()
    for view in VIEWS.values():
        assert_packed_as(COPIES[make_copy](view(weight)), view(weight.dequantize()))


@pytest.mark.parametrize("make_copy", COPIES)
def test_a_copy_has_the_same_bytes_and_is_independent(format, make_copy):
    weight = packmul.quantize(torch.randn(19, 256), format)
    blocks, duplicate = weight.to_blocks(), COPIES[make_copy](weight)
    weight.copy_(packmul.quantize(torch.ones(19, 256), "q8_0"))
    assert torch.equal(duplicate.to_blocks(), blocks)


def test_a_cast_keeps_the_bytes(weight, dtype, grad_mode):
    blocks, dense = weight.to_blocks(), weight.dequantize(dtype)
    with grad_mode():
        cast = weight.to(dtype, copy=True)
        weight.copy_(torch.ones(48, 512))
    assert_packed_as(cast, dense)
    assert torch.equal(cast.to_blocks(), blocks)


def test_a_saved_slice_holds_only_its_public_bytes(weight):
    saved = pickle.dumps(weight[3:5])
    assert weight[3:5].to_blocks().numpy().tobytes() in saved
    assert len(saved) < weight.nbytes / 4


def test_tied_weights_are_saved_and_loaded_once(weight):
    file = io.BytesIO()
    torch.save({"embedding": weight.detach(), "head": weight.detach()}, file)
    assert file.tell() < weight.nbytes + 4096
    file.seek(0)
    embedding, head = torch.load(file, weights_only=True).values()
    assert embedding.data_ptr() == head.data_ptr()
    assert torch.equal(head.to_blocks(), weight.to_blocks())


def test_an_unknown_saved_version_is_refused(weight):
    # A weight with an input order needs the newest version.
    rebuild, (version, state) = weight.with_input_order(range(weight.shape[1])).__reduce_ex__(2)
    with pytest.raises(packmul.Error, match=f"saved in version {version + 1}"):
        rebuild(version + 1, state)
    with pytest.raises(packmul.Error, match="saved in version 2"):
        rebuild(2, state)


def test_loads_onto_meta(weight):
    loaded = through_torch_save(weight, map_location="meta")
    assert (loaded.format, loaded.shape, loaded.is_meta) == ("q4_k", weight.shape, True)


@pytest.mark.parametrize("imports", ["packmul, torch", "torch, packmul"])
def test_a_new_process_loads_with_weights_only(weight, imports, tmp_path, run_python):
    torch.save({"weight": weight}, tmp_path / "weights.pt")
    code = f"""
        import {imports}
        weight = torch.load({str(tmp_path / "weights.pt")!r}, weights_only=True)["weight"]
        print(weight.to_blocks().numpy().tobytes().hex())
    """
    assert run_python(code) == weight.to_blocks().numpy().tobytes().hex()


def test_flatten_and_unflatten(weight):
    view = weight[5:, 256:].t()
    names, context = view.__tensor_flatten__()
    assert all(getattr(view, name).data_ptr() % 64 == 0 for name in names)
    inner = {name: getattr(view, name).clone() for name in names}
    rebuilt = PackedTensor.__tensor_unflatten__(inner, context, view.shape, view.stride())
    del inner
    assert_packed_as(rebuilt, view.dequantize())


# Copying into a weight


def test_the_numpy_array_is_read_only(weight):
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0


@pytest.mark.parametrize("view", ["detach", "data", "t"])
def test_a_copy_into_a_whole_view_reaches_every_view(weight, view, grad_mode):
    values, rows = torch.randn(48, 512), weight[5:9]
    with grad_mode():
        VIEWS[view](weight).copy_(VIEWS[view](values))
    dense = packmul.quantize(values, "q4_k").dequantize()
    assert_packed_as(weight, dense)
    assert_packed_as(rows, dense[5:9])


def test_a_number_can_be_copied(weight):
    assert_packed_as(weight.copy_(0), torch.zeros(48, 512))


def test_a_packed_source_is_copied_without_loss(weight):
    source = packmul.quantize(torch.randn(60, 1024), "q8_0")[7:55, 512:]
    weight.copy_(source)
    assert weight.format == "q8_0"
    assert torch.equal(weight.to_blocks(), source.to_blocks())


def test_assigning_packed_data_rebinds_the_parameter(exact):
    layer, other = packed_layer(), packmul.quantize(torch.randn(48, 256).half(), "q8_0")
    parameter, x = layer.weight, torch.randn(256)
    parameter.data = other
    assert layer.weight is parameter
    assert_packed_as(parameter, other.dequantize())
    assert torch.equal(layer(x), F.linear(x, other, layer.bias))


def test_a_dense_parameter_given_packed_data_raises_when_used(weight):
    layer = nn.Linear(512, 48)
    layer.weight.data = weight
    with pytest.raises(RuntimeError, match="replace the parameter"):
        layer(torch.randn(512))


# In a module


def test_casting_a_module_keeps_ties_and_bytes(dtype):
    model = nn.Sequential(nn.Embedding(48, 512), packed_layer())
    parameter = model[0].weight = model[1].weight
    blocks = parameter.to_blocks()
    model.to(dtype)
    assert model[0].weight is model[1].weight is parameter
    assert torch.equal(parameter.to_blocks(), blocks)
    assert model(torch.tensor([1, 2])).dtype == dtype


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(assign):
    source, target, x = packed_layer("q6_k"), packed_layer(), torch.randn(3, 512)
    target.load_state_dict(through_torch_save(source.state_dict()), assign=assign)
    assert isinstance(target.weight, nn.Parameter)
    assert torch.equal(target.weight.to_blocks(), source.weight.to_blocks())
    assert torch.equal(target(x), source(x))


def test_state_dicts_load_between_dense_and_packed():
    dense, packed = nn.Linear(512, 48), packed_layer()
    packed.load_state_dict(dense.state_dict())
    assert_packed_as(packed.weight, packmul.quantize(dense.weight, "q4_k").dequantize())
    dense.load_state_dict(packed.state_dict())
    assert torch.equal(dense.weight, packed.weight.dequantize())


@pytest.mark.parametrize("make_copy", ["deepcopy", "pickle"])
def test_a_copied_module_has_a_packed_parameter(make_copy):
    layer = packed_layer()
    duplicate = COPIES[make_copy](layer)
    assert isinstance(duplicate.weight, nn.Parameter)
    assert_packed_as(duplicate.weight, layer.weight.dequantize())


def test_a_parameter_is_rebuilt_from_its_type():
    parameter = packed_layer().weight
    rebuilt = type(parameter)(parameter.to("meta"), requires_grad=False)
    assert isinstance(rebuilt, nn.Parameter)
    assert (rebuilt.format, rebuilt.shape, rebuilt.is_meta) == ("q4_k", parameter.shape, True)


def test_addresses_tell_tied_weights_from_others(weight):
    assert weight.data_ptr() == weight.detach().data_ptr()
    others = [weight, weight.clone(), weight[16:]]
    assert len({other.data_ptr() for other in others}) == len(others)
