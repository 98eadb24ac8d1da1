"""The input as a transformers model that can run, and which of its weights each tensor is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from packmul import Error
from packmul.calibration.model import float_weights
from packmul.checkpoints import Checkpoint
from packmul.converter.llama_layout import current_name
from packmul.converter.source import Source
from packmul.models import hub
from packmul.models.language.names import name_table
from packmul.models.slots import Slot, unpack_weights
from packmul.pretrained import from_pretrained

# Most processors are much faster in float32, but a larger model keeps its stored type to fit.
_MOST_VALUES_IN_FLOAT32 = 2 * 10**9
# transformers splits or joins some of a GGUF's matrices; the parts have the same inputs.
_STORED_PARTS = {
    ".attn_q.": (".attn_qkv.",),
    ".ffn_gate_up_exps.": (".ffn_gate_exps.", ".ffn_up_exps."),
}


def check_runnable(path: Path, source: Source) -> None:
    if not (source.is_for_llama_cpp or (path / "config.json").is_file()):
        raise Error(
            f"{path}: calibration text needs a language model, as a GGUF or a folder with a "
            "config.json; for other models, use quantize_model or an importance matrix"
        )


def load_float_model(path: Path, source: Source) -> Any:
    is_small = sum(tensor.size for tensor in source.tensors) <= _MOST_VALUES_IN_FLOAT32
    large_type = "auto" if path.is_dir() else torch.bfloat16
    with hub.without_loading_bar(when=True):
        model = from_pretrained(
            path, dtype=torch.float32 if is_small else large_type, progress=False
        )
    unpack_weights(model)
    return model


def weights_by_tensor(
    model: Any, source: Source, checkpoint: Checkpoint | None
) -> dict[str, list[Slot]]:
    """By the tensors' names in the output, for those whose rows run along the layer's inputs."""
    rename = current_name if checkpoint is None else name_table(model, checkpoint)
    tensors = {tensor.origin or tensor.name: tensor for tensor in source.tensors}
    found = {}
    for slots in float_weights(model).values():
        names = {rename(slot.name) for slot in slots}
        names |= {slot.name.removeprefix(f"{model.base_model_prefix}.") for slot in slots}
        names |= {slot.name for slot in slots}
        for old, parts in _STORED_PARTS.items():
            names |= {name.replace(old, part) for name in names for part in parts}
        for tensor in (tensors[name] for name in sorted(names) if name in tensors):
            is_upright = source.is_for_llama_cpp or tensor.is_transposed or not slots[0].transposed
            if is_upright and tensor.shape[-1] == slots[0].matrix.shape[-1]:
                found[tensor.name] = slots
    return found
