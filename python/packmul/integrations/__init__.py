"""Teaches Hugging Face's libraries to pack, save and load weights, once they are imported."""

from __future__ import annotations

from functools import partial, wraps
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packmul._base.imports import after_import, plug
from packmul.checkpoints.resuming import mark_packed, unflatten_in_place

if TYPE_CHECKING:
    from torch import nn

__all__ = ["mark_packed"]

# Some pickled models name the hook so.
_unflatten_in_place = unflatten_in_place

# Each library's module of quantizers, and its module and base class of models.
_LIBRARIES = {
    "transformers": ("quantizers.auto", "modeling_utils", "PreTrainedModel"),
    "diffusers": ("quantizers.auto", "models.modeling_utils", "ModelMixin"),
}


def register_on_import() -> None:
    for library, (quantizers, models, base) in _LIBRARIES.items():
        plug(f"{library}.{quantizers}", partial(_register, library))
        after_import(f"{library}.{models}", partial(_wrap_saving, library, base))
    for library in ("accelerate", "peft"):
        plug(library, partial(_extend, library))


def _register(library: str, _: ModuleType) -> None:
    import_module(f"{__name__}.for_{library}")


def _extend(library: str, module: ModuleType) -> None:
    import_module(f"{__name__}.for_{library}").plug_into(module)


def _wrap_saving(library: str, base: str, models: ModuleType) -> None:
    """A library asks a quantizer only if it loaded the model with one. Here the weights decide."""
    original = getattr(models, base).save_pretrained

    @wraps(original)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        from packmul.integrations.weights import has_packed_weights, is_marked

        if not has_packed_weights(self) and not is_marked(self):
            return original(self, *args, **kwargs)
        given = signature(original).bind(self, *args, **kwargs).arguments
        with import_module(f"{__name__}.for_{library}").ready_to_save(self, given):
            return original(self, *args, **kwargs)

    getattr(models, base).save_pretrained = save_pretrained
