"""`from_pretrained` for a GGUF: builds the model that the file describes, and fills it."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from packmul import Error
from packmul.checkpoints import Checkpoint
from packmul.models import empty
from packmul.models.language.configs import build_config, check_config
from packmul.models.language.generation import generation_settings
from packmul.models.language.hparams import Hyperparameters
from packmul.models.loading.into import load_tensors, naming_file
from packmul.models.packing import Repacker
from packmul.models.placing import Placement
from packmul.models.plan import Recipe


def load_model(
    tensors: Checkpoint, recipe: Recipe | None, *, progress: bool, **options: Any
) -> Any:
    """The model, in evaluation mode. `options` are those of transformers' `from_pretrained`."""
    with naming_file(tensors):
        hparams = Hyperparameters(tensors)
        building = empty.take_options(options, torch.float32)
        placement = Placement.taken_from(options)
        options.pop("trust_remote_code", None)
        config = _config(hparams, options)
        if config.model_type == "gemma2" and config.attn_logit_softcapping:
            # Older releases of transformers choose SDPA, which has no soft cap.
            building.setdefault("attn_implementation", "eager")
        model = empty.build(config, building)
        generation = generation_settings(hparams)
        repacker = Repacker(model, recipe)
        load_tensors(model, tensors, strict=True, progress=progress, convert=repacker)
    model.quantization_report = repacker.finish()
    placement.apply(model)
    if model.can_generate():
        for name, value in generation.items():
            setattr(model.generation_config, name, value)
        if model.generation_config.pad_token_id is None and (stops := hparams.vocabulary.stops()):
            model.generation_config.pad_token_id = stops[0]
    return model.eval()


def _config(hparams: Hyperparameters, options: dict[str, Any]) -> Any:
    config = options.pop("config", None)
    if config is None:
        config = build_config(hparams, options)
    elif options:
        raise Error(f"with a config, give {next(iter(options))!r} as one of its settings")
    else:
        check_config(hparams, config)
    config = copy.deepcopy(config)
    config.name_or_path = os.fspath(hparams.tensors.path)
    return config
