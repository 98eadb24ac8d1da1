"""Teaches transformers and diffusers to pack, save and load weights, once they are imported."""

from __future__ import annotations

import warnings
from functools import partial, wraps
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packmul._base.imports import after_import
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
        after_import(f"{library}.{quantizers}", partial(_register, library))
        after_import(f"{library}.{models}", partial(_wrap_saving, library, base))
    after_import("peft", _plug_into_peft)


def _plug_into_peft(peft: ModuleType) -> None:
    try:
        import_module(f"{__name__}.for_peft").plug_into(peft)
    except AttributeError as error:
        warnings.warn(f"packmul cannot plug into this peft: {error}", stacklevel=2)


def _register(library: str, quantizers: ModuleType) -> None:
    try:
        import_module(f"{__name__}.for_{library}")
    except ImportError as error:  # the library must still import for those who need no packmul
        warnings.warn(f"packmul cannot plug into this {library}: {error}", stacklevel=2)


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
