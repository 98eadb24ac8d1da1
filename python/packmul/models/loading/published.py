"""Where other tools' layers differ from the float ones that they replaced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.published.settings import CONFIG_KEYS
from packmul.models.slots import find_tied_slots
from packmul.models.sources import Source


def adapted(
    model: nn.Module, sources: Mapping[str, Source], tensors: PublishedCheckpoint
) -> dict[str, Source]:
    slots = {slot.name: slot for slots in find_tied_slots(model) for slot in slots}
    result = {}
    for name, source in sources.items():
        slot = slots.get(name)
        if slot is None and _is_zero_bias(source, tensors):
            continue
        is_linear = len(source.shape) == 2 and tensors.is_quantized(source.stored_name)
        if slot and slot.transposed and is_linear and tensors.transposes_conv1d:
            source = source.then(Tensor.t, source.shape[::-1])
        result[name] = source
    return result


def forget_scheme(config: Any) -> None:
    """The weights are now packmul's, and are saved as such."""
    for owner in (config, getattr(config, "text_config", None) or config):
        for key in CONFIG_KEYS:
            vars(owner).pop(key, None)


def _is_zero_bias(source: Source, tensors: PublishedCheckpoint) -> bool:
    """AutoGPTQ gives one to each layer that had none."""
    layer, _, role = source.stored_name.rpartition(".")
    return role == "bias" and tensors.is_quantized(f"{layer}.weight") and not source.read().any()
