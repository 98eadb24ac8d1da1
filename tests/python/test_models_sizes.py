"""Memory footprints and device maps count packed bytes, as the `gguf` package counts them."""

import accelerate
import gguf
import pytest
import torch
from accelerate.utils import compute_module_sizes
from torch import nn
from transformers.integrations import accelerate as transformers_maps

import packmul
from tiny_models import build, formats, output, packed


def true_size(model):
    """Tied weights count once."""
    held, total = formats(model), sum(buffer.nbytes for buffer in model.buffers())
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType[held.get(name, "f32").upper()]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        total += weight.numel() // values * size
    return total


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt-oss", "flux"])
def test_memory_footprint(family, device):
    model = packed(family, "q4_0")
    expected = true_size(model)
    assert expected < 0.3 * build(family).get_memory_footprint()
    if device == "meta" and family in ("llama", "gpt2"):
        model.to(device).tie_weights()
    assert model.to(device).get_memory_footprint() == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt-oss"])
def test_module_sizes(family):
    model = packed(family, "q4_0")
    assert transformers_maps.compute_module_sizes(model)[0][""] == true_size(model)
    sizes = compute_module_sizes(packmul.skeleton(model))
    assert sizes[""] == true_size(model)
    assert sizes[model.base_model_prefix] == true_size(model.base_model)


def accelerate_map(model, max_memory):
    return accelerate.infer_auto_device_map(packmul.skeleton(model), max_memory)


@pytest.mark.parametrize("infer", [accelerate_map, transformers_maps.infer_auto_device_map])
def test_a_device_map_keeps_what_fits_packed(infer):
    model = packed("llama", "q4_0")
    room = 2 * true_size(model)
    assert set(infer(model, {"cpu": room}).values()) == {"cpu"}
    assert "disk" in infer(build("llama"), {"cpu": room}).values()
    assert set(infer(model, {"cpu": room // 3}).values()) == {"cpu", "disk"}


def test_the_skeletons_map_dispatches_the_model(tmp_path, exact):
    model = packed("llama", "q4_0")
    expected = output(model, "llama")
    places = accelerate_map(model, {"cpu": true_size(model) * 2 // 3})
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    assert {weight.device.type for weight in model.parameters()} == {"cpu", "meta"}
    torch.testing.assert_close(output(model, "llama"), expected)


def test_a_skeleton_shares_nothing_that_changes():
    model = nn.Sequential(
        nn.Linear(32, 32), nn.utils.parametrizations.weight_norm(nn.Linear(32, 4))
    )
    model.extend([model[0], nn.BatchNorm1d(4), nn.LazyLinear(4)])
    packmul.quantize_model(model, "q8_0", pure=True, progress=False)
    before = [(id(tensor), tensor.dtype) for tensor in (*model.parameters(), *model.buffers())]
    skeleton = packmul.skeleton(model).half()
    skeleton[0].register_forward_hook(print)
    assert skeleton[0] is skeleton[2]
    assert all(tensor.is_meta for tensor in skeleton.state_dict().values())
    assert [(id(t), t.dtype) for t in (*model.parameters(), *model.buffers())] == before
    assert not model[0]._forward_hooks
    with pytest.raises(packmul.Error, match=r"needs a torch\.nn\.Module, not dict"):
        packmul.skeleton({})
