"""`from_pretrained` for a GGUF, or another tool's checkpoint: builds the model, and fills it."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import torch

from packmul import Error
from packmul._base.tensors import DTYPES
from packmul.checkpoints import Checkpoint, load
from packmul.checkpoints.folder import HUB_OPTIONS, Folder
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published import schemes, settings
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.shards import INDEX_NAMES, USUAL_NAMES, shards_of
from packmul.checkpoints.source import fetch_model, transformers_weights
from packmul.models import hub
from packmul.models.language.configs import build_config, check_config
from packmul.models.language.generation import generation_settings
from packmul.models.language.hparams import Hyperparameters
from packmul.models.loading.into import load_tensors, naming_file
from packmul.models.packing import Repacker
from packmul.models.placing import Placement
from packmul.models.plan import ModelRecipe

_NEEDLESS_OPTIONS = ("config", "use_safetensors", "weights_only")
_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")


def load_gguf(
    tensors: Checkpoint, recipe: ModelRecipe | None, *, progress: bool, **options: Any
) -> Any:
    """The model, in evaluation mode. `options` are those of transformers' `from_pretrained`.

    The vocabulary is gone from the metadata of `tensors` afterwards.
    """
    with naming_file(tensors):
        hparams = Hyperparameters(tensors)
        building = _take_model_options(options, torch.float32)
        placement = Placement(options)
        options.pop("trust_remote_code", None)
        config = _gguf_config(hparams, options)
        if config.model_type == "gemma2" and config.attn_logit_softcapping:
            # Older releases of transformers choose SDPA, which has no soft cap.
            building.setdefault("attn_implementation", "eager")
        generation, stops = generation_settings(hparams), hparams.vocabulary.stops()
        hparams.free_vocabulary()
        model = hub.empty_model(config, building)
        _fill(model, tensors, recipe, progress)
    placement.apply(model)
    if model.can_generate():
        for name, value in generation.items():
            setattr(model.generation_config, name, value)
        if model.generation_config.pad_token_id is None and stops:
            model.generation_config.pad_token_id = stops[0]
    return model.eval()


def _take_model_options(options: dict[str, Any], default_dtype: torch.dtype) -> dict[str, Any]:
    """Removes from `options` those of `from_pretrained` that say how to build the model."""
    asked = options.pop("dtype", options.pop("torch_dtype", None))
    dtype = default_dtype if asked in (None, "auto") else asked
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES:
        raise Error(f"dtype must be float32, bfloat16 or float16, not {asked!r}")
    options.pop("low_cpu_mem_usage", None)  # scripts pass it out of habit
    return {"dtype": dtype} | {it: options.pop(it) for it in _MODEL_OPTIONS if it in options}


def _gguf_config(hparams: Hyperparameters, options: dict[str, Any]) -> Any:
    config = options.pop("config", None)
    if config is None:
        config = build_config(hparams, options)
    elif options:
        raise Error(f"with a config, give {next(iter(options))!r} as one of its settings")
    else:
        check_config(hparams, config)
    return _changed(config, {"name_or_path": os.fspath(hparams.tensors.path)})


def _fill(model: Any, tensors: Checkpoint, recipe: ModelRecipe | None, progress: bool) -> None:
    repacker = Repacker(model, recipe)
    load_tensors(model, tensors, strict=True, progress=progress, convert=repacker)
    model.quantization_report = repacker.finish()


def is_published(source: str, config: Any, options: dict[str, Any]) -> bool:
    """Refuses an unknown scheme before any weight is fetched."""
    folder = hub.folder_of(source, options)
    where = Path(source, options.get("subfolder") or "", settings.CONFIG)
    named = settings.in_config(settings.Settings(str(where), config.to_dict()))
    if named is not None and named.get("quant_method") == layout.METHOD:
        return False
    if named is not None:
        schemes.named_by(named)
        return True
    if any(map(folder.find, settings.METHODS_BY_FILE)):
        return True
    # Some schemes show in the tensors alone.
    reads_others = options.get("variant") or options.get("use_safetensors") is False
    path = None if reads_others else _weights_in(folder)
    return path is not None and PublishedHeader(shards_of(path)).scheme is not None


def load_published(
    source: str, config: Any, recipe: ModelRecipe | None, *, progress: bool, **options: Any
) -> Any:
    """The model, in evaluation mode. `options` are those of transformers' `from_pretrained`."""
    folder = hub.folder_of(source, options)
    for name in (*HUB_OPTIONS, "subfolder", *_NEEDLESS_OPTIONS):
        options.pop(name, None)
    if options.pop("quantization_config", None) is not None:
        raise Error(f"{source!r} is already quantized, so it takes no quantization_config")
    generation = options.pop("generation_config", None)
    is_trusted = bool(options.pop("trust_remote_code", False))
    stored_type = next((it for it in DTYPES if it == config.dtype), torch.float32)
    building = _take_model_options(options, stored_type)
    placement = Placement(options)
    config = _changed(config, options | {"name_or_path": source})
    model = hub.empty_model(config, building, trust_remote_code=is_trusted)

    if (path := _weights_in(folder)) is None:
        raise Error(
            f"{folder} has no {USUAL_NAMES[0]}, and no {INDEX_NAMES[0]} to list its shards; "
            "a quantized checkpoint must be in safetensors"
        )
    with load(path) as tensors, naming_file(tensors):
        if not isinstance(tensors, PublishedCheckpoint):
            raise Error("its configuration names a scheme, but none of its tensors is quantized")
        _fill(model, tensors, recipe, progress)
    _add_adapter(model, folder)
    placement.apply(model)
    if model.can_generate():
        if generation is None and (file := folder.find("generation_config.json")) is not None:
            with hub.loading("the settings", str(file)):
                generation = type(model.generation_config).from_dict(read_json(file))
        model.generation_config = generation or model.generation_config
    return model.eval()


def _add_adapter(model: Any, folder: Folder) -> None:
    """One that lies in the model's folder, as transformers does for a float model."""
    if (file := folder.find("adapter_config.json")) is not None:
        if folder.find("adapter_model.safetensors") is None:
            folder.find("adapter_model.bin")
        with hub.loading("the adapter", str(file)):
            model.load_adapter(str(file.parent))


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for key, value in changes.items():
        if not hasattr(config, key):
            raise Error(f"{key!r} is neither an option for a quantized checkpoint nor a setting")
        setattr(config, key, value)
    return config


def _weights_in(folder: Folder) -> Path | None:
    """The file, or the first shard, with the others and the settings beside it."""
    name = transformers_weights(folder) or _named_by_autogptq(folder)
    return None if name is None else fetch_model(folder, name)[0]


def _named_by_autogptq(folder: Folder) -> str | None:
    """Such as gptq_model-4bit-128g.safetensors."""
    if (file := folder.find("quantize_config.json")) is None:
        return None
    own = read_json(file)
    usual = f"gptq_model-{own.get('bits')}bit-{own.get('group_size')}g"
    name = f"{Path(str(own.get('model_file_base_name') or usual)).name}.safetensors"
    return name if folder.find(name) else None
