"""Moving, repacking, writing and saving: each result is the CPU's, and lies on the `device`."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import packmul
from accuracy import error
from device_weights import gaussian
from packmul import PackedTensor
from packmul.compat import PostQuantWeight, WeightTensorWithLinearActivationScaleMetadata

SHAPE = 48, 256


def assert_same(result, reference, device):
    assert (type(result), result.device, result.dtype) == (type(reference), device, reference.dtype)
    if isinstance(result, PackedTensor):
        assert (result.format, result.nbytes) == (reference.format, reference.nbytes)
        result, reference = result.dequantize(), reference.dequantize()
    assert_close(result.cpu(), reference)


def test_moving_and_blocks_lose_nothing(format, device):
    on_cpu, values = gaussian(format, "cpu", SHAPE)
    layer = torch.nn.Linear(256, 48, bias=False)
    layer.weight = torch.nn.Parameter(on_cpu, requires_grad=False)
    weight = layer.to(device, torch.bfloat16).weight
    assert (type(weight), weight.device, weight.dtype) == (PackedTensor, device, torch.bfloat16)
    blocks = weight.to_blocks()
    again = packmul.from_blocks(blocks, format, SHAPE)
    assert blocks.device == again.device == device
    assert torch.equal(again.scaled(weight.scale).dequantize().cpu(), values.float())
    assert torch.equal(layer.cpu().weight.dequantize(torch.float32), values.float())


def adapted(weight):
    weight = weight.clone()
    weight.add_adapter("first", torch.randn(2, 256), torch.randn(48, 2))
    weight.add_adapter("second", torch.randn(3, 256), torch.randn(48, 3))
    weight.rescale_adapter("second", 0.5)
    weight.remove_adapter("first")
    return weight


def dressed(weight):
    return adapted(weight.with_input_order(torch.randperm(256)).with_input_scale(torch.rand(256)))


def assigned(weight, values):
    weight.data = values
    return weight


def spliced(weight):
    weight[16:32] = weight[:16].clone()
    return weight


def saved(weight, **options):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


# Of a packed weight, a dense one and indices, all on one device.
CHANGES = {
    "quantize": lambda w, d, i: packmul.quantize(d.half(), "q4_k", importance=d[0].abs()),
    "with a scale": lambda w, d, i: packmul.quantize(d, "int4", input_scale=d[0].abs()),
    "with a Hessian": lambda w, d, i: packmul.quantize(d, "q8_0", hessian=d[0].abs().diag()),
    "by a rule": lambda w, d, i: packmul.quantize(d, "mxfp8", scale_rule="ceil"),
    "again": lambda w, d, i: packmul.quantize(w, "q4_0"),
    "sparsify": lambda w, d, i: packmul.sparsify(d, sparsity=0.8, importance=d[0].abs()),
    "sparsify codes": lambda w, d, i: packmul.sparsify(packmul.quantize(d, "int8"), sparsity=0.8),
    "int8 codes": lambda w, d, i: packmul.int8_codes(packmul.quantize(d, "int8"))[0],
    "codes": lambda w, d, i: packmul.to_codes(packmul.quantize(d, "int4"))[1],
    "from codes": lambda w, d, i: packmul.from_codes((d > 0).byte(), "nf4", d[:, :1].abs()),
    "clone": lambda w, d, i: w.clone(),
    "clone a part": lambda w, d, i: adapted(w)[5:22, 32:96].clone(),
    "deepcopy": lambda w, d, i: copy.deepcopy(dressed(w)),
    "contiguous": lambda w, d, i: w[::2].contiguous(),
    "cat": lambda w, d, i: torch.cat([w, adapted(w)[:7]]),
    "cat columns": lambda w, d, i: torch.cat([w, dressed(w)], 1),
    "stack": lambda w, d, i: torch.stack([w, adapted(w)]),
    "pick matrices": lambda w, d, i: w.view(4, 12, 256)[i].clone(),
    "pick within": lambda w, d, i: w.view(4, 12, 256)[:, i],
    "pick by a list": lambda w, d, i: w.view(4, 12, 256)[:, [1, 0]],
    "input scale": lambda w, d, i: dressed(w).input_scale,
    "input order": lambda w, d, i: dressed(w).input_order,
    "scaled": lambda w, d, i: dressed(w).scaled(3),
    "add": lambda w, d, i: w.add_(d).add_(2),
    "add and take away": lambda w, d, i: w.add_(d).sub_(d),
    "assign": lambda w, d, i: assigned(w, w.dequantize() + d),
    "assign back": lambda w, d, i: assigned(w.clone().add_(d), w.dequantize()),
    "copy": lambda w, d, i: w.with_input_scale(2).copy_(d),
    "copy from the CPU": lambda w, d, i: w.copy_(d.cpu()),
    "copy its own values": lambda w, d, i: w.copy_(w.dequantize().cpu()),
    "copy packed": lambda w, d, i: w.copy_(packmul.quantize(d.cpu(), "q4_0")),
    "splice": lambda w, d, i: spliced(w),
    "multiply": lambda w, d, i: w.mul_(d),
    "pickle": lambda w, d, i: pickle.loads(pickle.dumps(w[3:9].cpu())).to(d.device),
    "torch.save": lambda w, d, i: saved(dressed(w)),
    "to_empty": lambda w, d, i: torch.empty_like(w.to("meta"), device=d.device),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_result_is_that_of_the_cpu(device, change):
    results = []
    for place in (device, "cpu"):
        torch.manual_seed(0)
        dense, indices = torch.randn(SHAPE).to(place), torch.tensor([3, 0, 3]).to(place)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results.append(CHANGES[change](gaussian("q8_0", place, SHAPE)[0], dense, indices))
    assert_same(*results, device)


def test_map_location_moves_a_saved_weight_and_ties_survive(device):
    weight = dressed(gaussian("q4_k", device, SHAPE)[0])
    first, second = saved([weight, weight.detach()], map_location="cpu")
    assert first.is_cpu
    assert first.data_ptr() == second.data_ptr()
    assert_same(saved(first, map_location=device), first, device)


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_files_hold_weights_of_any_device(device, suffix, tmp_path):
    weight, _ = gaussian("q4_k", device, SHAPE)
    weight = dressed(weight) if suffix == "safetensors" else weight
    state = {"weight": weight, "bias": torch.randn(48).to(device)}
    packmul.save(state, path := tmp_path / f"layer.{suffix}")
    layer = torch.nn.Linear(256, 48, device=device)
    packmul.load_into(layer, path, progress=False)
    for name, tensor in layer.state_dict().items():
        assert_same(tensor, state[name].cpu(), device)


def test_compat_classes_compute_on_the_device(device, forbid_dequantize):
    weight, values = gaussian("q4_k", "cpu", SHAPE)
    scale, x = torch.rand(256) + 0.5, torch.randn(3, 256)
    scaled = WeightTensorWithLinearActivationScaleMetadata(weight, scale).to(device)
    post = PostQuantWeight.from_float(values.float()[:32], "mxfp8")
    forbid_dequantize()
    assert error(F.linear(x.to(device), scaled), x.double() / scale @ values.t()) <= 1e-5
    assert error(F.linear(x.to(device), post.to(device)), F.linear(x, post).double()) <= 0.01
