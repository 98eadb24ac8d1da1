"""Teaches Hugging Face's libraries to pack, save and load weights, once they are imported."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial, wraps
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any

from packmul._base.imports import plug
from packmul.checkpoints.resuming import mark_packed

__all__ = ["mark_packed"]

# Each module's class that saves a model into a folder, the method, and its name for the folder.
_SAVERS = {
    "transformers.modeling_utils": ("PreTrainedModel", "save_pretrained", "save_directory"),
    "diffusers.models.modeling_utils": ("ModelMixin", "save_pretrained", "save_directory"),
    "diffusers.pipelines.pipeline_utils": (
        "DiffusionPipeline",
        "save_pretrained",
        "save_directory",
    ),
    "accelerate.accelerator": ("Accelerator", "save_model", "save_directory"),
    "sentence_transformers": ("SentenceTransformer", "save", "path"),
}


def register_on_import() -> None:
    for library in ("transformers", "diffusers"):
        plug(f"{library}.quantizers.auto", partial(_register, library))
    for module, saver in _SAVERS.items():
        plug(module, partial(_wrap_saving, *saver))
    for module in ("accelerate", "peft", "sentence_transformers.base.modules.module"):
        plug(module, _extend)


def _register(library: str, _: ModuleType) -> None:
    import_module(f"{__name__}.for_{library}")


def _integration_of(module: ModuleType) -> ModuleType:
    return import_module(f"{__name__}.for_{module.__name__.partition('.')[0]}")


def _extend(module: ModuleType) -> None:
    _integration_of(module).plug_into(module)


def _wrap_saving(name: str, method: str, folder_argument: str, module: ModuleType) -> None:
    """A library asks a quantizer only if it loaded the model with one. Here the weights decide."""
    original = getattr(getattr(module, name), method)
    # Where it is inherited, the class's siblings need it too.
    owner = next(it for it in getattr(module, name).__mro__ if method in vars(it))

    @wraps(original)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        from packmul.integrations.saving import holds_packed_model, save_staged

        call = signature(original).bind(self, *args, **kwargs)
        if not holds_packed_model(call.arguments.get("model", self)):
            return original(self, *args, **kwargs)
        prepare = getattr(_integration_of(module), "ready_to_save", None)
        with prepare(self, dict(call.arguments)) if prepare else nullcontext():
            return save_staged(original, call, folder_argument)

    setattr(owner, method, save)
