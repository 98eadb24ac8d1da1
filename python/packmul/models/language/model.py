"""Builds the model that a file describes, and fills it."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from packmul import Error
from packmul.checkpoints import Checkpoint
from packmul.models import hub
from packmul.models.language.configs import build_config
from packmul.models.language.header import Header
from packmul.models.language.repacking import Repacker
from packmul.models.language.tokenizer import stop_tokens
from packmul.models.loading.into import load_tensors, naming_file
from packmul.models.plan import Recipe
from packmul.models.slots import PACKABLE_DTYPES

_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")
# Scripts pass these out of habit, and here they would change nothing.
_NEEDLESS_OPTIONS = ("low_cpu_mem_usage", "trust_remote_code")


def load_model(
    tensors: Checkpoint, recipe: Recipe | None, *, progress: bool, **options: Any
) -> Any:
    """The model, in evaluation mode. `options` are those of transformers' `from_pretrained`."""
    with naming_file(tensors):
        header = Header(tensors)
        model = _empty_model(header, options)
        repacker = Repacker(model, recipe)
        load_tensors(model, tensors, strict=True, progress=progress, convert=repacker)
    model.quantization_report = repacker.report()
    if model.can_generate() and (stops := stop_tokens(header)):
        generation = model.generation_config
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        if generation.pad_token_id is None:
            generation.pad_token_id = stops[0]
    return model.eval()


def _empty_model(header: Header, options: dict[str, Any]) -> Any:
    dtype = _compute_type(options.pop("dtype", options.pop("torch_dtype", None)))
    if str(options.pop("device_map", "cpu")) not in ("cpu", "auto", "None"):
        raise Error("packed weights compute on the CPU, so device_map can only be 'cpu' or 'auto'")
    for name in _NEEDLESS_OPTIONS:
        options.pop(name, None)
    model_options = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}

    config = options.pop("config", None)
    if config is None:
        config = build_config(header, options)
    elif options:
        raise Error(f"with a config, give {next(iter(options))!r} as one of its settings")
    elif isinstance(config, str | os.PathLike):
        config = hub.load_config(hub.checked_source(config))
    config = copy.deepcopy(config)
    config.name_or_path = os.fspath(header.tensors.path)

    with hub.loading("the model", config.name_or_path), torch.device("meta"):
        model = hub.model_class(config)._from_config(config, dtype=dtype, **model_options)
    if dtype == torch.float16:
        # T5's activations overflow float16 in these layers.
        for name, module in model.named_modules():
            if name.rpartition(".")[2] in (model._keep_in_fp32_modules or ()):
                module.float()
    return model


def _compute_type(dtype: object) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.float32
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(named, torch.dtype) or named not in PACKABLE_DTYPES:
        raise Error(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    return named
