"""Casts of modules, sizes in memory, shared and pinned memory, and other processes."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from packmul import Error
from packmul.tensor.state import from_state, to_state


@pytest.fixture
def layer():
    layer = nn.Linear(512, 48)
    packmul.quantize_model(layer, "q4_k", progress=False)
    return layer


@pytest.mark.parametrize("target", [torch.bfloat16, "cpu", "meta"], ids=str)
def test_a_module_moves_while_a_view_and_a_graph_hold_its_weight(layer, target):
    x, blocks = torch.randn(2, 512, requires_grad=True), layer.weight.to_blocks()
    view = layer.weight.t()
    y = torch.mm(x, view)
    layer.to(target)
    assert isinstance(layer.weight, nn.Parameter)
    assert (layer.weight.dtype, layer.weight.device) == (layer.bias.dtype, layer.bias.device)
    assert hasattr(layer.weight, "__tensor_flatten__")
    y.sum().backward()
    assert_close(x.grad[0], view.dequantize().sum(1), atol=0.01, rtol=0.01)
    assert torch.equal(view.t().to_blocks(), blocks)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn], ids=str)
def test_a_cast_to_a_type_without_kernels_keeps_the_bytes(layer, dtype):
    blocks = layer.weight.to_blocks()
    assert layer.to(dtype).weight.dtype == dtype
    assert torch.equal(layer.float().weight.to_blocks(), blocks)


def test_a_float64_module_passes_gradcheck(layer):
    assert torch.autograd.gradcheck(layer.double(), torch.randn(512).double().requires_grad_())


def test_to_empty_leaves_a_layer_packed(layer):
    state = {name: value.clone() for name, value in layer.state_dict().items()}
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(layer.weight.to_blocks(), state["weight"].to_blocks())
    assert type(torch.empty_like(layer.weight)) is torch.Tensor


def test_elements_have_their_packed_size(layer):
    for weight in (layer.weight, layer.weight.to("meta"), layer.weight.half().t()):
        assert weight.numel() * weight.element_size() == 48 * 2 * 144


def test_the_storage_gives_no_address_and_does_not_abort(layer):
    assert not layer.weight.untyped_storage().is_shared()
    with pytest.raises(RuntimeError, match="no dense memory"):
        layer.weight.untyped_storage().data_ptr()


def test_the_bits_of_the_values_can_be_read(layer):
    weight = layer.weight.bfloat16()
    assert torch.equal(weight.view(torch.int16), weight.dequantize().view(torch.int16))


def test_pinning_reaches_every_part(layer, monkeypatch):
    """Pinned memory needs an accelerator, so copies with a mark stand in for it."""
    pinned = []

    def pin(tensor):
        pinned.append(tensor.clone())
        return pinned[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: any(t is one for one in pinned))
    layer.weight.add_adapter("a", torch.randn(2, 512), torch.randn(48, 2))
    weight, x = torch.ops.aten.pin_memory(layer.weight), torch.randn(512)
    assert len(pinned) == 4
    assert torch.ops.aten.is_pinned(weight)
    assert not torch.ops.aten.is_pinned(layer.weight)
    assert torch.equal(F.linear(x, weight.to("cpu", non_blocking=True), layer.bias), layer(x))


def test_a_product_sees_a_write_to_the_last_rows_of_shared_memory():
    values, x = torch.randn(160, 768), torch.randn(2, 768)
    weight = packmul.quantize(values, "q8_0").share_memory_()
    elsewhere = ForkingPickler.loads(ForkingPickler.dumps(weight))
    for each in (weight, elsewhere):
        F.linear(x, each)
    values[16:] = torch.randn(144, 768) / 100
    written = packmul.quantize(values, "q8_0")
    weight.copy_(written)
    for each in (weight, elsewhere):
        assert torch.equal(F.linear(x, each), F.linear(x, written))


def test_sharing_keeps_the_values_and_leaves_copies_apart(layer):
    x, before = torch.randn(512), layer.weight.half()
    expected, blocks = layer(x), before.to_blocks()
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared()
    assert torch.equal(layer(x), expected)
    after = layer.weight.half()
    layer.weight.copy_(torch.zeros(48, 512))
    assert layer.weight.is_shared()
    assert torch.equal(before.to_blocks(), blocks)
    assert torch.equal(after.to_blocks(), blocks)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.mul_(2),
        lambda w: w.copy_(packmul.quantize(w, "q8_0")),
        lambda w: w.add_adapter("a", torch.ones(1, 512), torch.ones(48, 1)),
    ],
)
def test_a_write_that_other_processes_would_miss_raises(layer, write):
    with pytest.raises(Error, match="shared memory"):
        write(layer.weight.share_memory_())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_computes_with_the_same_memory(method, tmp_path, run_python):
    (tmp_path / "worker.py").write_text(
        "import torch\n"
        "def work(layer, results):\n"
        "    results.put(layer(torch.ones(256)).tolist())\n"
        "    layer.weight.copy_(torch.zeros(48, 256))\n"
    )
    code = f"""
        import packmul, torch, worker
        layer = torch.nn.Linear(256, 48)
        packmul.quantize_model(layer, "q4_k", progress=False)
        expected = layer(torch.ones(256)).tolist()
        context = torch.multiprocessing.get_context({method!r})
        results = context.Queue()
        process = context.Process(target=worker.work, args=(layer.share_memory(), results))
        process.start()
        print(results.get(timeout=100) == expected)
        process.join()
        print(layer.weight.format, layer.weight.dequantize().any().item())
    """
    code = f"        import sys; sys.path.insert(0, {str(tmp_path)!r})" + code
    assert run_python(code).split() == ["True", "q4_k", "False"]


DAMAGE = {
    "no rows": lambda header, tensors: header.pop("rows"),
    "a negative stride": lambda header, tensors: header["geometry"][1].__setitem__(0, -512),
    "a larger shape": lambda header, tensors: header["geometry"][0].__setitem__(0, 49),
    "an unknown type": lambda header, tensors: header.update(dtype="int8"),
    "another rank": lambda header, tensors: header.update(adapters=[["a", 3]]),
    "unlisted adapters": lambda header, tensors: header.pop("adapters"),
    "a lost factor": lambda header, tensors: tensors.pop("up"),
    "a short factor": lambda header, tensors: tensors.update(up=tensors["up"][1:]),
    "a short delta": lambda header, tensors: tensors.update(delta=torch.ones(3)),
    "short blocks": lambda header, tensors: tensors.update(blocks=tensors["blocks"][1:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_state_is_refused(layer, damage):
    layer.weight.add_adapter("a", torch.randn(2, 512), torch.randn(48, 2))
    header, tensors = to_state(layer.weight)
    DAMAGE[damage](header, tensors)
    with pytest.raises(Error):
        from_state(header, tensors)
