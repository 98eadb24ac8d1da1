"""Lets sentence-transformers save and load packed weights in its own modules, such as `Dense`.

They hand their weights straight to the safetensors package, which holds only plain tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from packmul.checkpoints import load, save
from packmul.checkpoints.safetensors.header import has_descriptions
from packmul.integrations.weights import has_packed_weights
from packmul.models.loading.into import load_into


def plug_into(module: Any) -> None:
    module.save_safetensors_model = _saving(module.save_safetensors_model)
    module.load_safetensors_model = _loading_model(module.load_safetensors_model)
    module.load_safetensors_file = _loading_file(module.load_safetensors_file)


def _saving(save_model: Callable[..., None]) -> Callable[..., None]:
    @wraps(save_model)
    def save_any_model(model: nn.Module, filename: str, *args: Any, **options: Any) -> None:
        if has_packed_weights(model):
            save(model.state_dict(), filename)
        else:
            save_model(model, filename, *args, **options)

    return save_any_model


def _loading_model(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load_model)
    def load_any_model(model: nn.Module, filename: str, strict: bool = True, **options: Any) -> Any:
        if not has_descriptions(filename):
            return load_model(model, filename, strict, **options)
        report = load_into(model, filename, strict=strict, progress=False)
        return report.missing_keys, report.unexpected_keys

    return load_any_model


def _loading_file(load_file: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load_file)
    def load_any_file(filename: str, *args: Any, **options: Any) -> Any:
        if not has_descriptions(filename):
            return load_file(filename, *args, **options)
        with load(filename) as tensors:
            return dict(tensors)

    return load_any_file
