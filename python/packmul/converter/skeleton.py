"""Tells what a checkpoint's tensors are, from the model that its configuration builds on meta.

Names alone do not say which weights are tied, joined or held as [in, out]. With this, `convert`
plans the very matrices that `quantize_model` would.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from packmul import Error
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.converter.constraints import layers_obstacle
from packmul.converter.source import SourceTensor, transposed
from packmul.models import hub
from packmul.models.loading.converting import targets
from packmul.models.loading.stored import is_spare_bias, is_stored_transposed
from packmul.models.parameters import outline
from packmul.models.slots import Slot, find_tied_slots


def with_layers(folder: Path, tensors: list[SourceTensor]) -> list[SourceTensor]:
    return [
        _as_weight(tensor, slots) if slots and not slots[0].is_vector else tensor
        for tensor, slots in _with_slots(folder, tensors)
    ]


def as_in_float(tensors: list[SourceTensor], file: PublishedCheckpoint) -> list[SourceTensor]:
    """Another tool's tensors, as the checkpoint of the float model would have them."""
    kept = []
    for tensor, slots in _with_slots(file.path.parent, tensors):
        slot = slots[0] if slots else None
        if is_stored_transposed(tensor.name, slot, file):
            kept.append(replace(transposed(tensor), is_transposed=False))
        elif slots is None or not is_spare_bias(tensor.name, slot, file):
            kept.append(tensor)
    return kept


def _with_slots(
    folder: Path, tensors: list[SourceTensor]
) -> list[tuple[SourceTensor, list[Slot] | None]]:
    """None, if transformers is missing or cannot build the model without its own code."""
    try:
        model = hub.empty_model(hub.load_config(str(folder)), {"dtype": torch.float32})
    except Error:
        return [(tensor, None) for tensor in tensors]
    groups = {slot.name: slots for slots in find_tied_slots(model) for slot in slots}
    names = targets(model, {tensor.name: tensor.shape for tensor in tensors})
    return [(tensor, groups.get(names[tensor.name], [])) for tensor in tensors]


def _as_weight(tensor: SourceTensor, slots: list[Slot]) -> SourceTensor:
    matrix = outline(slots)
    tensor = replace(tensor, matrix=matrix, slots=slots)
    # Some checkpoints hold experts the other way round than their model does.
    is_reversed = tensor.shape == (*matrix.shape[:-2], *matrix.shape[:-3:-1])
    is_as_held = tensor.shape == slots[0].parameter.shape
    is_transposed = slots[0].transposed if is_as_held else is_reversed
    return transposed(tensor) if is_transposed and not layers_obstacle(tensor) else tensor
