"""Lets accelerate's `save_state`, `load_state` and `save_model` use safetensors.

They hand a state dict straight to that package, which holds only plain tensors.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from packmul.checkpoints.safetensors import flat
from packmul.checkpoints.safetensors.header import SafetensorsHeader, has_descriptions
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.integrations.saving import save_staged

save_model = partial(save_staged, "save_directory", None)


def clean_state_dict(original: Callable[..., Any], state_dict: dict[str, Any]) -> Any:
    return flat.flatten(state_dict) if flat.has_packed(state_dict) else original(state_dict)


def load_model(
    original: Callable[..., Any], model: nn.Module, filename: Any, strict: bool = True, **more: Any
) -> Any:
    if not has_descriptions(filename):
        return original(model, filename, strict, **more)
    with SafetensorsCheckpoint(SafetensorsHeader([Path(filename)])) as tensors:
        return model.load_state_dict(dict(tensors), strict)
