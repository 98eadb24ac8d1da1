"""Loads a transformers model with packed weights."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from packmul import Error
from packmul.models import hub
from packmul.models.packing import apply_recipe
from packmul.models.plan import LayerFilter, LayerFormats, Recipe


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    format: str | None = None,
    *,
    filter: LayerFilter | None = None,
    layer_formats: LayerFormats | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model, of the class that its configuration names, and packs it.

    Weights are packed straight from the memory-mapped checkpoint, so no float copy of the model
    is allocated unless `dtype` asks for a 16-bit type other than the stored one.

    Args:
        name_or_path: a Hugging Face name or a folder.
        format: a name from `packmul.formats()`, or None to leave the weights as stored.
        filter, layer_formats, progress: as in `quantize_model`.
        **kwargs: passed to transformers' `from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model. With a format, its `quantization_report` tells what became of each weight.

    Raises:
        packmul.Error: for a bad format (before any download) or a model that does not load.
    """
    if format is None and (filter is not None or layer_formats is not None):
        raise Error("filter and layer_formats need a format")
    recipe = None if format is None else Recipe(format, filter, layer_formats)
    source = hub.checked_source(name_or_path)
    config = hub.load_config(source, **kwargs)

    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None)) or "auto"
    # Widening loses nothing, so it can wait until the large weights are packed.
    widen_later = recipe is not None and dtype in (torch.float32, "float32")
    with hub.loading("the model", source):
        loader = hub.model_class(config, trust_remote_code=bool(kwargs.get("trust_remote_code")))
        loaded = loader.from_pretrained(source, dtype="auto" if widen_later else dtype, **kwargs)
    if recipe is None:
        return loaded

    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.quantization_report = apply_recipe(model, recipe, progress=progress)
    if widen_later:
        _widen(model)
    release_checkpoint(model)
    return loaded


def _widen(model: nn.Module) -> None:
    model.to(torch.float32)
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "dtype"):
            config.dtype = torch.float32


def release_checkpoint(model: nn.Module) -> None:
    """Copies what stayed in float: one bias left in a mapped file keeps all of it mapped."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (nn.Parameter, torch.Tensor) and tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()
