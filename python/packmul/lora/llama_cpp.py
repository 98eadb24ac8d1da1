"""Reads llama.cpp's GGUF adapters into PEFT's names and row order."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from packmul import Error, PackedTensor
from packmul.checkpoints import Checkpoint
from packmul.lora.files import Contents
from packmul.lora.layers import Layers
from packmul.models.architectures import architecture_named
from packmul.models.hub import is_transformers_model
from packmul.models.language.hparams import EMBEDDING
from packmul.models.language.names import halves_from_pairs, name_table

_FACTOR = re.compile(r"(.+\.weight)\.lora_([ab])")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def read_adapter(path: Path, layers: Layers | None) -> Contents:
    with Checkpoint(path) as file:
        metadata = file.metadata
        if metadata.get("adapter.type") != "lora":
            raise Error("it is a GGUF file, but its adapter.type is not 'lora'")
        if "adapter.alora.invocation_tokens" in metadata:
            raise Error("it acts only after certain tokens, which is no plain LoRA")
        if layers is None or not is_transformers_model(layers.model):
            raise Error("llama.cpp's adapters are for a transformers model")
        stored_name = name_table(layers.model, file)
        own_names = {stored_name(f"{name}.weight"): name for name in layers.modules}
        is_rotated = architecture_named(metadata["general.architecture"]).rotates_neighbours

        tensors = {}
        for key, stored in file.items():
            value = stored.dequantize() if isinstance(stored, PackedTensor) else stored
            match = _FACTOR.fullmatch(key)
            if match is None or value.ndim != 2:
                tensors[key] = value
                continue
            weight, letter = match[1], match[2].upper()
            layer = own_names.get(weight, weight)
            if weight == EMBEDDING:
                tensors[f"{layer}.lora_embedding_{letter}"] = value.t() if letter == "A" else value
                continue
            if is_rotated and letter == "B":
                value = _in_transformers_order(weight, value, layers.model.config)
            tensors[f"{layer}.lora_{letter}.weight"] = value
    # For llama.cpp an alpha of 0 is none.
    alpha = metadata.get("adapter.lora.alpha")
    return Contents(tensors, {"lora_alpha": alpha} if alpha else {})


def _in_transformers_order(weight: str, up: Tensor, config: Any) -> Tensor:
    """Only the rows of queries and keys are in another."""
    setting = _HEADS.get(weight.split(".")[-2])
    if setting is None or len(up) % (2 * getattr(config, setting)):
        return up
    return halves_from_pairs(getattr(config, setting), up)
