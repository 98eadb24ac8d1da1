"""Lets sentence-transformers save and load packed weights in its own modules, such as `Dense`.

They hand their weights straight to the safetensors package, which holds only plain tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from packmul.checkpoints import serialization
from packmul.checkpoints.safetensors.header import has_descriptions
from packmul.integrations.saving import save_staged
from packmul.integrations.weights import has_packed_weights
from packmul.models.loading.into import load_into

Function = Callable[..., Any]

save = partial(save_staged, "path", None)


def save_model(
    original: Function, model: nn.Module, filename: str, *args: Any, **more: Any
) -> None:
    if has_packed_weights(model):
        serialization.save(model.state_dict(), filename)
    else:
        original(model, filename, *args, **more)


def load_model(
    original: Function, model: nn.Module, filename: str, strict: bool = True, **more: Any
) -> Any:
    if not has_descriptions(filename):
        return original(model, filename, strict, **more)
    report = load_into(model, filename, strict=strict, progress=False)
    return report.missing_keys, report.unexpected_keys


def load_file(original: Function, filename: str, *args: Any, **more: Any) -> Any:
    if not has_descriptions(filename):
        return original(filename, *args, **more)
    with serialization.load(filename) as tensors:
        return dict(tensors)
