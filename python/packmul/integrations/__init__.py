"""All that touches another library. It acts on each only once that is imported."""

from functools import partial
from importlib import import_module
from types import ModuleType

from packmul._base.imports import plug
from packmul.checkpoints.resuming import mark_packed
from packmul.integrations import patches

__all__ = ["mark_packed"]


def register_on_import() -> None:
    for library in ("transformers", "diffusers"):
        plug(f"{library}.quantizers.auto", partial(_register, library))
    patches.schedule()


def _register(library: str, _: ModuleType) -> None:
    import_module(f"{__name__}.for_{library}")
