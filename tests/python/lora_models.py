"""Packed models and their dense twins, with the same random adapters from PEFT."""

import peft
import torch

import packmul
import tiny_models
from packmul import PackedTensor

TARGETS = {
    "llama": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "flux": [
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "add_q_proj",
        "net.0.proj",
        "linear",
        "x_embedder",
    ],
}


def pair(family, format="q4_0", dtype=torch.float32, **options):
    """A packed model, and a dense one with its values."""
    model = tiny_models.build(family)
    packmul.quantize_model(model, format, pure=True, progress=False, **options)
    return model.to(dtype), tiny_models.dense_twin(model)


def lora_config(family, **options):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": TARGETS.get(family)}
    return peft.LoraConfig(**defaults | {"fan_in_fan_out": family == "gpt2"} | options)


def randomize(model, name="default", size=0.1):
    """Equal adapters get equal values, and none is zero as PEFT leaves it."""
    generator = torch.Generator().manual_seed(sum(name.encode()))
    for key, parameter in model.named_parameters():
        if "lora_" in key and name in key.split("."):
            noise = size * torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(parameter * (1 + noise) if "magnitude" in key else noise)
    return model


def with_peft(model, family, **options):
    return randomize(peft.get_peft_model(model, lora_config(family, **options))).eval()


def output(model, family):
    return tiny_models.output(model, family, dtype=model.dtype)


def packed_weights(model):
    return [weight for weight in model.parameters() if isinstance(weight, PackedTensor)]


def all_blocks(model):
    """Raises while a weight has a delta or an adapter."""
    weights = (w.t() if w.stride(-1) != 1 else w for w in packed_weights(model))
    return torch.cat([weight.to_blocks().flatten() for weight in weights])


def held(model):
    """Changes if a parameter is replaced, or gains anything."""
    return [(id(p), p.nbytes) for _, p in model.named_parameters(remove_duplicate=False)]


def factors(layer, outputs=64, inputs=64, rank=4, size=0.1):
    return {
        f"{layer}.lora_A.weight": size * torch.randn(rank, inputs),
        f"{layer}.lora_B.weight": size * torch.randn(outputs, rank),
    }
