"""Loads a GGUF or safetensors file into a module that the caller has built."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from packmul import Error
from packmul.checkpoints import Checkpoint, load
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.published.settings import CONFIG_KEYS
from packmul.checkpoints.resuming import mark_packed
from packmul.models.fusing import set_fused
from packmul.models.hub import import_transformers, is_transformers_model
from packmul.models.language.configs import check_config
from packmul.models.language.hparams import EMBEDDING, Hyperparameters
from packmul.models.language.names import name_table, translated
from packmul.models.loading.converting import converted
from packmul.models.loading.filling import Conversion, LoadReport, fill
from packmul.models.loading.original_names import renamed_if_needed
from packmul.models.loading.stored import as_in_float_model, file_sources
from packmul.models.slots import check_is_module, slots_by_name


def load_into(
    model: nn.Module,
    path: str | os.PathLike[str],
    filename: str | None = None,
    *,
    strict: bool = True,
    progress: bool = True,
    **hub_options: Any,
) -> LoadReport:
    """Replaces a module's parameters and buffers with a file's tensors, still packed.

    The module may be on the meta device, so that its float weights never exist. Each tensor
    takes the dtype of the one that it replaces.

    Args:
        model: any module. The file uses its names, or for a transformers model llama.cpp's or its
            checkpoint's, or the original ones for a diffusers model.
        path, filename, **hub_options: a file, a folder, or a Hub repo and a file in it, as in
            `packmul.load`.
        strict: whether a missing or an unexpected tensor is an error.
        progress: whether to show progress on stderr.

    Returns:
        The `missing_keys` and `unexpected_keys`, which `strict` leaves empty.

    Raises:
        packmul.Error: names the file, the tensor and the cause. The model is then unchanged.
    """
    check_is_module("load_into", model)
    if is_transformers_model(model):
        import_transformers()  # which names one that is too old
    with load(path, filename, **hub_options) as tensors, naming_file(tensors):
        is_for_llama_cpp = EMBEDDING in tensors and not hasattr(model, "token_embd")
        if is_transformers_model(model) and is_for_llama_cpp:
            check_config(Hyperparameters(tensors), model.config)
        return load_tensors(model, tensors, strict=strict, progress=progress)


def load_tensors(
    model: nn.Module,
    tensors: Checkpoint,
    *,
    strict: bool,
    progress: bool,
    convert: Conversion | None = None,
) -> LoadReport:
    wanted = slots_by_name(model).keys()
    sources = file_sources(tensors, wanted)
    stored_name: Callable[[str], str] = str
    if not is_transformers_model(model):
        sources = renamed_if_needed(model, sources)
    elif EMBEDDING in sources.keys() - wanted:
        stored_name = name_table(model, tensors)
        sources = translated(model, tensors, sources, stored_name)
    else:
        is_published = isinstance(tensors, PublishedCheckpoint)
        sources = converted(model, sources, may_have_own_names=not is_published)
    if isinstance(tensors, PublishedCheckpoint):
        sources = as_in_float_model(model, sources, tensors)
    report = fill(
        model, sources, strict=strict, progress=progress, convert=convert, stored_name=stored_name
    )
    if is_transformers_model(model):
        _tell_transformers(model, tensors)
    mark_packed(model)
    set_fused(model)
    return report


@contextmanager
def naming_file(tensors: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Error as error:
        path = repr(os.fspath(tensors.path))
        if path in str(error):
            raise
        raise Error(f"cannot load {path}: {error}") from error


def _tell_transformers(model: Any, tensors: Checkpoint) -> None:
    """Loading may have untied weights. Another tool's are now packmul's, and are saved as such."""
    ties = getattr(model, "all_tied_weights_keys", {})
    for target, source in list(ties.items()):
        if model.get_parameter_or_buffer(target) is not model.get_parameter_or_buffer(source):
            del ties[target]
    if isinstance(tensors, PublishedCheckpoint):
        for owner in (model.config, getattr(model.config, "text_config", None) or model.config):
            for key in CONFIG_KEYS:
                vars(owner).pop(key, None)
