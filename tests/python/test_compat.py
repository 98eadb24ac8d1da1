"""GGMLTensor, as InvokeAI uses its own, against the gguf package's decoder."""

import copy
import gc
import io
import pickle
import weakref

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from torch import nn
from torch.testing import assert_close

import ggml_reference
import packmul
from accuracy import error
from packmul.compat import GGMLTensor

NUMBER_TYPES = {Type.F64: "f8", Type.I8: "i1", Type.I16: "i2", Type.I32: "i4", Type.I64: "i8"}
FOR_ACTIVATIONS = {Type.Q8_1, Type.Q8_K}
BLOCK_TYPES = sorted(set(Type) - set(NUMBER_TYPES) - FOR_ACTIVATIONS)


def wrapped(*shape, kind=Type.Q8_0, dtype=torch.float32):
    """A GGMLTensor of random values, and those values as the gguf package decodes them."""
    data = gguf.quantize(torch.randn(shape).numpy(), kind)
    values = torch.from_numpy(gguf.dequantize(data, kind)).to(dtype)
    return GGMLTensor(torch.from_numpy(data), kind, torch.Size(shape), dtype), values


def assert_holds(tensor, values):
    assert type(tensor) is GGMLTensor
    assert_close(tensor.get_dequantized_tensor(), values, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _no_chosen_precision(monkeypatch):
    monkeypatch.setattr("packmul._base.precision._default_precision", None)


@pytest.fixture(params=[Type.Q8_0, Type.F16, Type.F32, Type.BF16], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_every_type_keeps_its_bytes_and_multiplies_them(kind, forbid_dequantize):
    # Bytes in this range keep every kind of scale finite.
    shape = gguf.quant_shape_to_byte_shape((24, 512), kind)
    data = torch.randint(32, 60, shape, dtype=torch.uint8)
    if kind in (Type.F32, Type.F16):
        data = data.view(torch.float32 if kind is Type.F32 else torch.float16)
    values = torch.from_numpy(ggml_reference.decode(data.numpy(), kind.name.lower()))
    tensor = GGMLTensor(data, kind, values.shape, torch.float32)
    assert_holds(tensor, values)
    assert_close(tensor.quantized_data, data, rtol=0, atol=0)
    assert tensor.nelement() * tensor.element_size() == tensor.nbytes == data.nbytes
    forbid_dequantize()
    x = torch.randn(5, 512)
    assert error(F.linear(x, tensor), F.linear(x.double(), values.double())) < 1e-5


@pytest.mark.parametrize("kind", NUMBER_TYPES, ids=lambda kind: kind.name)
def test_plain_numbers(kind):
    data = torch.from_numpy(np.arange(-3, 3, dtype=NUMBER_TYPES[kind]).reshape(2, 3))
    tensor = GGMLTensor(data, kind, data.shape, torch.float16)
    assert_holds(tensor, data.half())
    assert_close(tensor.quantized_data, data)


def test_describes_itself():
    data = torch.from_numpy(gguf.quantize(np.ones((32, 64), np.float32), Type.Q8_0))
    tensor = GGMLTensor(
        data=data,
        ggml_quantization_type=Type.Q8_0,
        tensor_shape=torch.Size([32, 64]),
        compute_dtype=torch.bfloat16,
    )
    assert tensor.shape == tensor.size() == tensor.tensor_shape == (32, 64)
    assert (tensor.size(-1), tensor.quantized_shape) == (64, (32, 68))
    assert (tensor.dtype, tensor.compute_dtype) == (torch.uint8, torch.bfloat16)
    assert tensor._ggml_quantization_type is Type.Q8_0
    assert tensor.requires_grad_() is tensor
    assert not tensor.requires_grad
    assert f"{tensor}" == "GGMLTensor(type=Q8_0, shape=[32, 64], compute_dtype=torch.bfloat16)"


def test_data_stored_in_another_shape():
    stored, values = wrapped(30, 256)
    tensor = GGMLTensor(stored.quantized_data, Type.Q8_0, (160, 48), torch.float32)
    x = torch.randn(48)
    assert tensor.quantized_data.shape == (30, 272)
    assert_close(F.linear(x, tensor), F.linear(x, values.view(160, 48)))


def test_a_host_can_correct_the_shape(kind, grad_mode):
    tensor, values = wrapped(1, 4096, kind=kind)
    with grad_mode():
        tensor.quantized_data = tensor.quantized_data.view(64, -1)
        tensor.tensor_shape = torch.Size([64, 64])
    assert tensor.shape == (64, 64)
    assert len(tensor.quantized_data) == 64
    assert_holds(tensor, values.view(64, 64))


def test_one_copy_stays_in_memory():
    data = gguf.quantize(np.ones((64, 256), np.float32), Type.Q8_0)
    given = weakref.ref(data)
    tensor = GGMLTensor(torch.from_numpy(data), Type.Q8_0, (64, 256), torch.float32)
    rebuilt = weakref.ref(tensor.quantized_data)
    del data
    gc.collect()
    assert given() is rebuilt() is None
    assert tensor.detach().data_ptr() == tensor.data_ptr() != tensor.clone().data_ptr()


def through_torch_save(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


STAYS_QUANTIZED = {
    "detach": lambda t: t.detach(),
    "data": lambda t: t.data,
    "clone": torch.clone,
    "to": lambda t: t.to(device=torch.device("cpu")),
    "to a copy": lambda t: t.to("cpu", non_blocking=True, copy=True),
    "parameter": nn.Parameter,
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("name", STAYS_QUANTIZED)
def test_copies_stay_quantized(name, kind, grad_mode):
    tensor, values = wrapped(32, 64, kind=kind, dtype=torch.bfloat16)
    with grad_mode():
        result = STAYS_QUANTIZED[name](tensor)
    assert_holds(result, values)
    assert torch.equal(result.quantized_data, tensor.quantized_data)


def test_on_meta(kind, grad_mode):
    tensor, _ = wrapped(32, 64, kind=kind)
    with grad_mode():
        moved = tensor.to("meta")
    for parked in (moved, GGMLTensor(moved.quantized_data, kind, (32, 64), torch.float32)):
        assert (type(parked), parked.shape, parked.nbytes) == (GGMLTensor, (32, 64), tensor.nbytes)
        assert parked.is_meta
        assert F.linear(torch.ones(64, device="meta"), parked).shape == (32,)


ON_VALUES = {
    "t": lambda a, b: a.t() @ b,
    "addmm": lambda a, b: torch.addmm(a[0], a, b),
    "addmm of transposed": lambda a, b: a.addmm(b, b.t(), beta=0.5),
    "linear": lambda a, b: F.linear(a, b),
    "mul": lambda a, b: a * b * 2,
    "add": lambda a, b: torch.add(a, b, alpha=3),
    "sub": lambda a, b: a - b,
    "views": lambda a, b: a[3:5].view(-1) + b.expand(2, 32, 32)[1, 7, 0],
    "cat": lambda a, b: torch.cat([a, b]),
    "embedding": lambda a, b: F.embedding(torch.tensor([3, 0]), a) + b[:2],
}


@pytest.mark.parametrize("sides", ["left", "right", "both"])
@pytest.mark.parametrize("name", ON_VALUES)
def test_operators_act_on_the_values(name, sides, grad_mode):
    for kind, dtype in [(Type.Q8_0, torch.float32), (Type.F16, torch.bfloat16)]:
        (a, dense_a), (b, dense_b) = (wrapped(32, 32, kind=kind, dtype=dtype) for _ in "ab")
        with grad_mode():
            result = ON_VALUES[name](
                dense_a if sides == "right" else a, dense_b if sides == "left" else b
            )
        assert (type(result), result.dtype) == (torch.Tensor, dtype)
        reference = ON_VALUES[name](dense_a.double(), dense_b.double())
        assert error(result, reference) < (1e-5 if dtype == torch.float32 else 0.01)


def test_allclose(kind):
    (a, values), (b, _) = wrapped(32, 64, kind=kind), wrapped(32, 64, kind=kind)
    assert torch.allclose(a, values)
    assert torch.allclose(values, a)
    assert torch.allclose(a, a.clone())
    assert not torch.allclose(a, b)


def test_other_floats_are_cast_unless_written_to(dtype):
    tensor, values = wrapped(32, 64, dtype=dtype)
    x = torch.ones(32, 64, dtype=torch.float64)
    assert (x * tensor).dtype == (tensor + x).dtype == F.linear(x, tensor).dtype == dtype
    assert torch.equal(x.add_(tensor), values.double() + 1)


CASTS = {
    "to": lambda t: t.to(dtype=torch.float32),
    "to with a device": lambda t: t.to("cpu", torch.float16),
    "to another tensor": lambda t: t.to(torch.ones(1)),
    "float": lambda t: t.float(),
    "bfloat16": lambda t: t.bfloat16(),
    "int": lambda t: t.int(),
    "type": lambda t: t.type(torch.FloatTensor),
}


@pytest.mark.parametrize("name", CASTS)
def test_asking_for_a_dtype_raises(name, kind, grad_mode):
    tensor, _ = wrapped(32, 64, kind=kind)
    with grad_mode(), pytest.raises(ValueError, match="cannot be cast"):
        CASTS[name](tensor)


WRITES = {
    "add_": lambda t: t.add_(1),
    "through data": lambda t: t.data.mul_(2),
    "copy_": lambda t: t.copy_(torch.ones(32, 64)),
    "row": lambda t: t.__setitem__(0, 0),
    "out": lambda t: torch.addmm(t, torch.ones(32, 32), t, out=t),
    "dense data": lambda t: setattr(t, "data", torch.ones(32, 64)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_raises(name, kind):
    tensor, values = wrapped(32, 64, kind=kind)
    with pytest.raises(packmul.Error, match="GGMLTensor"):
        WRITES[name](tensor)
    assert_holds(tensor, values)


def test_in_a_module(grad_mode, dtype):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(9, 64), nn.LayerNorm(64), nn.Linear(64, 32))
    reference = copy.deepcopy(model)
    pairs = {
        name: wrapped(*p.shape, kind=Type.F32 if name.startswith("1.") else Type.Q8_0, dtype=dtype)
        for name, p in model.named_parameters()
    }
    reference.load_state_dict({name: pair[1] for name, pair in pairs.items()}, assign=True)
    ids = torch.tensor([[1, 8, 3]])
    with grad_mode():
        model.load_state_dict({name: pair[0] for name, pair in pairs.items()}, assign=True)
        y = copy.deepcopy(model.to("cpu"))(ids)
    assert y.dtype == dtype
    assert error(y, reference(ids).double()) < (1e-5 if dtype == torch.float32 else 0.01)
    for name, parameter in model.named_parameters():
        assert isinstance(parameter, nn.Parameter)
        assert_holds(parameter, pairs[name][1])


def test_assigning_data_rebinds_the_parameter():
    parameter, (other, values) = nn.Parameter(wrapped(32, 64)[0]), wrapped(8, 32, kind=Type.Q4_0)
    parameter.data = other
    assert isinstance(parameter, nn.Parameter)
    assert parameter.shape == (8, 32)
    assert_holds(parameter, values)


def test_gradients_reach_the_input():
    (tensor, values), (bias, _) = wrapped(32, 64), wrapped(32)
    x = torch.randn(64, requires_grad=True)
    F.linear(x, tensor, bias).sum().backward()
    assert_close(x.grad, values.sum(0))


def test_exact_unless_the_user_asks_for_fast():
    (tensor, values), x = wrapped(64, 512), torch.randn(4, 512)
    packed = packmul.from_blocks(tensor.quantized_data, "q8_0", tensor.shape)
    fast = F.linear(x, packed)
    assert error(F.linear(x, tensor), F.linear(x, values)) < 1e-5 < error(fast, F.linear(x, values))
    with packmul.precision("fast"):
        assert torch.equal(F.linear(x, tensor), fast)
    packmul.set_precision("fast")
    assert torch.equal(F.linear(x, tensor), fast)


BYTES = torch.zeros(2, 34, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BYTES.numpy(), Type.Q8_0, (2, 32), torch.float32), "ndarray"),
        ((BYTES, 8, (2, 32), torch.float32), "GGMLQuantizationType"),
        ((BYTES, Type.Q8_K, (2, 32), torch.float32), "Q8_K is not a type"),
        ((BYTES, Type.Q8_0, (3, 32), torch.float32), "takes 102 bytes, but the data has 68"),
        ((BYTES.half(), Type.F32, (34,), torch.float32), "F32 data cannot be torch.float16"),
        ((BYTES, Type.Q8_0, (2, 32), torch.int8), "float type"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(packmul.Error, match=message):
        GGMLTensor(*arguments)


def test_the_package_is_an_attribute(run_python):
    assert run_python("import packmul; print(packmul.compat.GGMLTensor.__name__)") == "GGMLTensor"
