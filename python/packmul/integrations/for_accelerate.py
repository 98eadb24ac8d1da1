"""Lets accelerate's `save_state`, `load_state` and `save_model` use safetensors.

They hand a state dict straight to that package, which holds only plain tensors.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn

from packmul.checkpoints.safetensors import flat
from packmul.checkpoints.safetensors.header import SafetensorsHeader, has_descriptions
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint

StateDict = dict[str, Any]


def plug_into(accelerate: Any) -> None:
    clean = _flattening(accelerate.utils.other.clean_state_dict_for_safetensors)
    for module in (accelerate.utils.other, accelerate.accelerator):
        module.clean_state_dict_for_safetensors = clean
    accelerate.checkpointing.load_model = _unflattening(accelerate.checkpointing.load_model)


def _flattening(clean: Callable[[StateDict], StateDict]) -> Callable[[StateDict], StateDict]:
    @wraps(clean)
    def clean_or_flatten(state_dict: StateDict) -> StateDict:
        return flat.flatten(state_dict) if flat.has_packed(state_dict) else clean(state_dict)

    return clean_or_flatten


def _unflattening(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load_model)
    def load_any_model(
        model: nn.Module, filename: str | os.PathLike[str], strict: bool = True, **options: Any
    ) -> Any:
        if not has_descriptions(filename):
            return load_model(model, filename, strict, **options)
        with SafetensorsCheckpoint(SafetensorsHeader([Path(filename)])) as tensors:
            return model.load_state_dict(dict(tensors), strict)

    return load_any_model
