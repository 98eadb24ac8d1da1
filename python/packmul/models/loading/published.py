"""Where other tools' layers differ from the float ones that they replaced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.published.settings import CONFIG_KEYS
from packmul.models.loading.stored import StoredTensor
from packmul.models.slots import Slot, find_tied_slots


def adapted(
    model: nn.Module, sources: Mapping[str, StoredTensor], tensors: PublishedCheckpoint
) -> dict[str, StoredTensor]:
    slots = {slot.name: slot for slots in find_tied_slots(model) for slot in slots}
    result = {}
    for name, source in sources.items():
        if not is_spare_bias(source.stored_name, slots.get(name), tensors):
            is_turned = is_stored_transposed(source.stored_name, slots.get(name), tensors)
            result[name] = source.then(Tensor.t, source.shape[::-1]) if is_turned else source
    return result


def forget_scheme(config: Any) -> None:
    """The weights are now packmul's, and are saved as such."""
    for owner in (config, getattr(config, "text_config", None) or config):
        for key in CONFIG_KEYS:
            vars(owner).pop(key, None)


def is_spare_bias(name: str, slot: Slot | None, tensors: PublishedCheckpoint) -> bool:
    """AutoGPTQ gives one of zeros to each layer that had none."""
    layer, _, role = name.rpartition(".")
    is_bias = role == "bias" and tensors.is_quantized(f"{layer}.weight")
    return slot is None and is_bias and not tensors[name].any()


def is_stored_transposed(name: str, slot: Slot | None, tensors: PublishedCheckpoint) -> bool:
    """Most tools store a Conv1D's weight as a Linear's."""
    is_matrix = tensors.is_quantized(name) and len(tensors.info(name).shape) == 2
    return bool(slot and slot.transposed and is_matrix and tensors.transposes_conv1d)
