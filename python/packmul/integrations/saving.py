"""Runs another library's save of a packed model in a staged folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from inspect import BoundArguments
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from packmul.checkpoints.safetensors import flat
from packmul.checkpoints.staging import stage_of, staged
from packmul.integrations.weights import has_packed_weights, is_marked, replaced

# Where libraries keep safetensors' `save_file`. One that is missing here still saves whole, but its
# shards get no id, and a kill leaves them in the staged folder.
_WRITERS = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
    "sentence_transformers.sentence_transformer.modules.static_embedding": "save_safetensors_file",
}


def holds_packed_model(owner: Any) -> bool:
    """Of a module, or of a pipeline of them."""
    parts = [owner] if isinstance(owner, nn.Module) else vars(owner).values()
    models = (it for it in parts if isinstance(it, nn.Module))
    return any(has_packed_weights(it) or is_marked(it) for it in models)


def save_staged(save: Callable[..., Any], call: BoundArguments, folder_argument: str) -> Any:
    folder = call.arguments[folder_argument]
    # The ranks of a distributed checkpoint write together, so each cannot have a stage of its own.
    if folder is None or call.arguments.get("distributed_checkpoint"):
        return save(*call.args, **call.kwargs)
    for name, attribute in _WRITERS.items():
        writer = getattr(sys.modules.get(name), attribute, None)
        if writer is not None and not hasattr(writer, "writes_to_stage"):
            setattr(sys.modules[name], attribute, _writing_to_stage(writer))
    with staged(folder) as stage:
        call.arguments[folder_argument] = stage
        return save(*call.args, **call.kwargs)


@contextmanager
def postponed(owner: object, method: str, call: Callable[..., object]) -> Iterator[None]:
    """Calls of the method within the block go to `call` after it, when the files are in place."""
    calls = []
    with replaced(owner, **{method: lambda *args, **kwargs: calls.append((args, kwargs))}):
        yield
    for args, kwargs in calls:
        call(*args, **kwargs)


def _writing_to_stage(save_file: Callable[..., None]) -> Callable[..., None]:
    @wraps(save_file)
    def save(
        tensors: Mapping[str, Tensor],
        filename: str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if (stage := stage_of(filename)) is None:
            return save_file(tensors, filename, metadata, **options)
        plain = flat.flatten(tensors) if flat.has_packed(tensors) else tensors
        return stage.write(plain, Path(filename), metadata or {})

    save.writes_to_stage = True  # type: ignore[attr-defined]
    return save
