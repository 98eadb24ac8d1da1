"""Builds a transformers model on the meta device, for a file to fill."""

from __future__ import annotations

from typing import Any

import torch

from packmul import Error
from packmul._base.tensors import DTYPES
from packmul.models import hub

_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")


def take_options(options: dict[str, Any], default_dtype: torch.dtype) -> dict[str, Any]:
    """Removes from `options` those of `from_pretrained` that say how to build the model."""
    dtype = _compute_type(options.pop("dtype", options.pop("torch_dtype", None)), default_dtype)
    options.pop("low_cpu_mem_usage", None)  # scripts pass it out of habit
    return {"dtype": dtype} | {it: options.pop(it) for it in _MODEL_OPTIONS if it in options}


def build(config: Any, options: dict[str, Any], *, trust_remote_code: bool = False) -> Any:
    with hub.loading("the model", config.name_or_path), torch.device("meta"):
        kind = hub.model_class(config, trust_remote_code=trust_remote_code)
        if hasattr(kind, "_from_config"):
            model = kind._from_config(config, **options)
        else:
            model = kind.from_config(config, trust_remote_code=trust_remote_code, **options)
    if options["dtype"] == torch.float16:
        # T5's activations overflow float16 in these layers.
        for name, module in model.named_modules():
            if name.rpartition(".")[2] in (model._keep_in_fp32_modules or ()):
                module.float()
    if options["dtype"] != torch.float32:
        # Such as the biases by which a router chooses experts.
        parts = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and any(f".{part}." in f".{name}." for part in parts):
                tensor.data = tensor.data.float()
    return model


def _compute_type(dtype: object, default: torch.dtype) -> torch.dtype:
    if dtype in (None, "auto"):
        return default
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(named, torch.dtype) or named not in DTYPES:
        raise Error(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    return named
