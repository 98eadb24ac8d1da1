"""Small random models on the `device`, against their dense twins on the CPU."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only

import packmul
import tiny_models
from accuracy import error
from tiny_models import dense_twin as twin


def logits(model, family="llama"):
    inputs = tree_map_only(torch.Tensor, lambda it: it.to(model.device), tiny_models.inputs(family))
    with torch.no_grad():
        return model(**inputs)[0].cpu().double()


def assert_packed_on(model, device):
    assert tiny_models.formats(model)
    assert {it.device for it in (*model.parameters(), *model.buffers())} == {device}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_moved_model_generates_as_its_twin(device, family, exact, forbid_dequantize):
    model = tiny_models.packed(family)
    dense, prompt = twin(model), torch.tensor([[5, 17, 3]])
    assert_packed_on(model.to(device), device)
    forbid_dequantize()
    assert error(logits(model, family), logits(dense, family)) <= 1e-4
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    tokens = model.generate(prompt.to(device), **options)
    assert tokens.tolist() == dense.generate(prompt, **options).tolist()


def test_fast_keeps_a_models_perplexity(device):
    model = tiny_models.packed("llama", "q4_0").to(device)
    tokens = torch.randint(100, (4, 64)).to(device)
    losses = []
    for mode in ("fast", "exact"):
        with packmul.precision(mode), torch.no_grad():
            losses.append(model(tokens, labels=tokens).loss.item())
    assert losses[0] == pytest.approx(losses[1], abs=0.005)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "q4_0"},
        {"format": "sparse_int8", "sparsity": 0.8},
        {"format": "int4", "group_size": 32, "method": "awq+gptq"},
        {"format": "int4", "group_size": 32, "method": "awq"},
        {"format": "int8", "method": "smoothquant"},
        {"bits": 6.0},
    ],
    ids=lambda options: options.get("method") or options.get("format", "bits"),
)
def test_a_model_is_packed_where_it_is_as_well_as_on_the_cpu(device, options, exact):
    if "method" in options or "bits" in options:
        options = options | {"calibration": [torch.randint(100, (4, 32))]}
    kind = transformers.LlamaForCausalLM
    dense = kind(kind.config_class(**tiny_models.DECODER)).eval()
    errors = []
    for place in (torch.device("cpu"), device):
        model = copy.deepcopy(dense).to(place)
        packmul.quantize_model(model, **options, progress=False)
        assert_packed_on(model, place)
        errors.append(error(logits(model), logits(dense)))
    assert errors[1] == pytest.approx(errors[0], rel=0.25)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_peft_trains_and_merges(device, exact):
    packed = tiny_models.packed("llama")
    dense, model = with_lora(twin(packed)), with_lora(packed.to(device))
    tokens = torch.randint(100, (2, 9))
    for one in (dense, model):
        one(tokens.to(one.device), labels=tokens.to(one.device)).loss.backward()
    ours, theirs = ([p.grad for p in it.parameters() if p.requires_grad] for it in (model, dense))
    assert len(ours) == 8
    for gradient, reference in zip(ours, theirs, strict=True):
        assert error(gradient, reference.double()) <= 1e-3
    with pytest.warns(packmul.DeltaWarning):
        merged = model.merge_and_unload()
    assert_packed_on(merged, device)
    assert error(logits(merged), logits(dense)) <= 1e-4


def test_a_lora_is_added_baked_and_removed(device, exact, tmp_path):
    model = tiny_models.build("llama")
    packmul.quantize_model(model, "q8_0", filter=lambda name, _: "q_" not in name, progress=False)
    base, reference = logits(model), with_lora(twin(model))
    reference.save_pretrained(tmp_path)
    packmul.add_lora(model.to(device), tmp_path, name="style")
    assert error(logits(model), logits(reference)) <= 1e-4
    packmul.remove_lora(model, "style")
    assert_packed_on(model, device)
    assert error(logits(model), base) <= 1e-4
    packmul.add_lora(model, tmp_path)
    packmul.bake_lora(model)
    assert_packed_on(model, device)
    assert error(logits(model), logits(reference)) <= 0.03


def test_from_pretrained_follows_the_device_map(device, exact, tmp_path, monkeypatch):
    if device.type == "standin":  # which the Hub's kernels do not know
        monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda *_: None, False)
    tiny_models.build("llama").save_pretrained(tmp_path / "floats")
    options = {"format": "q8_0", "progress": False}
    reference = logits(twin(packmul.from_pretrained(tmp_path / "floats", **options)))
    model = packmul.from_pretrained(tmp_path / "floats", device_map=str(device), **options)
    model.save_pretrained(tmp_path / "packed")
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "packed", device_map=device
    )
    for one in (model, again):
        assert_packed_on(one, device)
        assert one.lm_head.weight is one.model.embed_tokens.weight
        assert error(logits(one), reference) <= 1e-4
