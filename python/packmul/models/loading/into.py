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
from packmul.checkpoints.resuming import mark_packed
from packmul.models.hub import import_transformers, is_transformers_model
from packmul.models.language import names as language_names
from packmul.models.language.hparams import EMBEDDING
from packmul.models.loading import converting, original_names, published
from packmul.models.loading.filling import Conversion, LoadReport, fill
from packmul.models.loading.stored import file_sources
from packmul.models.slots import check_is_module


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
        language_names.check_model(model, tensors)
        return load_tensors(model, tensors, strict=strict, progress=progress)


def load_tensors(
    model: nn.Module,
    tensors: Checkpoint,
    *,
    strict: bool,
    progress: bool,
    convert: Conversion | None = None,
) -> LoadReport:
    held = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    wanted = {name for name, _ in held}
    sources = file_sources(tensors, wanted)
    is_transformers = is_transformers_model(model)
    stored_name: Callable[[str], str] = str
    if is_transformers and EMBEDDING in sources.keys() - wanted:
        stored_name = language_names.name_table(model, tensors)
        sources = language_names.translated(model, tensors, sources, stored_name)
    elif is_transformers and isinstance(tensors, PublishedCheckpoint):
        sources = converting.converted(model, sources)
    elif is_transformers:
        sources = converting.converted_if_needed(model, sources)
    else:
        sources = original_names.renamed_if_needed(model, sources)
    if isinstance(tensors, PublishedCheckpoint):
        sources = published.adapted(model, sources, tensors)
    report = fill(
        model, sources, strict=strict, progress=progress, convert=convert, stored_name=stored_name
    )
    if is_transformers:
        language_names.adapt_to_weights(model)
    if isinstance(tensors, PublishedCheckpoint) and is_transformers:
        published.forget_scheme(model.config)
    mark_packed(model)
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
