"""Loads a transformers model with packed weights."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from packmul import Error
from packmul._base.errors import printable_errors
from packmul.models import hub, prequantized
from packmul.models.fusing import set_fused
from packmul.models.packing import apply_recipe
from packmul.models.patterns import LayerFilter
from packmul.models.plan import LayerFormats, ModelRecipe
from packmul.models.slots import release_checkpoint
from packmul.recipe.mixtures import name_with_options

_ONLY_FOR_FLOAT_MODELS = {"bits", "calibration", "importance", "method", "sparsity"}


@printable_errors()
def from_pretrained(
    name_or_path: str | os.PathLike[str],
    format: str | None = None,
    *,
    pure: bool = False,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
    filter: LayerFilter | None = None,
    layer_formats: LayerFormats | None = None,
    fuse: bool = True,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model with packed weights, from a checkpoint or a GGUF file.

    A checkpoint's weights are packed one by one as they are read, so no float copy of the model
    is allocated. Those of a GGUF, of a packed model's `save_pretrained` or of another tool's
    quantized checkpoint keep their codes. For a GGUF, `dtype` is what the model computes in:
    float32 by default.

    Args:
        name_or_path: a Hugging Face name, a folder or a GGUF file. `gguf_file=` picks a GGUF in a
            repository or a folder.
        format: a name from `packmul.formats()`, a mixture such as "q4_k_m", or None to leave the
            weights as stored. Of a GGUF's or another tool's weights, only those in more bits are
            quantized.
        pure, group_size, scaling, scale_dtype, filter, layer_formats, fuse, progress: as in
            `quantize_model`.
        **kwargs: passed to transformers' `from_pretrained`, such as `dtype` or `device_map`.

    Returns:
        The model. With a format, a GGUF or another tool's checkpoint, its `quantization_report`
        describes each weight.

    Raises:
        packmul.Error: for a bad format (before any download) or a model that does not load.
    """
    if isinstance(format, str) and format.lower().endswith(".gguf"):
        raise Error(f"the second argument is a format; name the file as gguf_file={format!r}")
    if format is None and (pure or filter is not None or layer_formats is not None):
        raise Error("pure, filter and layer_formats need a format")
    if misplaced := kwargs.keys() & _ONLY_FOR_FLOAT_MODELS:
        raise Error(f"{min(misplaced)}= is for quantize_model: load the model with no format first")
    format = name_with_options(format, group_size, scaling, scale_dtype)
    recipe = None if format is None else ModelRecipe(format, filter, layer_formats, pure=pure)
    if hub.is_gguf(name_or_path, kwargs):
        wants_info = kwargs.pop("output_loading_info", False)
        with hub.open_gguf(name_or_path, kwargs) as tensors:
            model = prequantized.load_gguf(tensors, recipe, progress=progress, **kwargs)
        set_fused(model, fuse)
        return (model, _faultless_info()) if wants_info else model

    source = hub.checked_source(name_or_path)
    config = hub.load_config(source, **kwargs)
    if prequantized.is_published(source, config, kwargs):
        wants_info = kwargs.pop("output_loading_info", False)
        model = prequantized.load_published(source, config, recipe, progress=progress, **kwargs)
        set_fused(model, fuse)
        return (model, _faultless_info()) if wants_info else model

    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None)) or "auto"
    # Widening loses nothing, so it can wait until the large weights are packed.
    widen_later = recipe is not None and dtype in (torch.float32, "float32")
    # transformers gives a model one quantizer. If it has one, the rest is packed afterwards.
    quantizers = getattr(config, "quantization_config", None), kwargs.get("quantization_config")
    packs_on_load = recipe is not None and not any(quantizers)
    if packs_on_load:
        from packmul.integrations.config import PackmulConfig  # it imports transformers

        kwargs["quantization_config"] = PackmulConfig(
            format, pure=pure, filter=filter, layer_formats=layer_formats, progress=progress
        )
    with hub.loading("the model", source), hub.without_loading_bar(when=packs_on_load):
        loader = hub.model_class(config, trust_remote_code=bool(kwargs.get("trust_remote_code")))
        loaded = loader.from_pretrained(source, dtype="auto" if widen_later else dtype, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    if recipe is not None and not packs_on_load:
        model.quantization_report = apply_recipe(model, recipe, progress=progress)
        release_checkpoint(model)
    elif recipe is None and os.path.isdir(source):
        release_checkpoint(model)  # its files may be overwritten, unlike those in the Hub's cache
    if widen_later:
        _widen(model)
    set_fused(model, fuse and getattr(kwargs.get("quantization_config"), "fuse", True))
    return loaded


def _faultless_info() -> dict[str, Any]:
    """transformers' loading info, where any difference would have been an error."""
    info = {f"{kind}_keys": set[str]() for kind in ("missing", "unexpected", "mismatched")}
    return {**info, "error_msgs": []}


def _widen(model: nn.Module) -> None:
    model.to(torch.float32)
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "dtype"):
            config.dtype = torch.float32
