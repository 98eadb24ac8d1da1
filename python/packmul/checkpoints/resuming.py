"""Lets a model load the plain tensors that stand for its packed ones in a safetensors file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def mark_packed(model: nn.Module) -> None:
    """Lets a model's `load_state_dict` take the tensors that its `save_pretrained` writes.

    That is how Trainer resumes. Any other module is left as it is.
    """
    if hasattr(model, "save_pretrained") and not was_packed(model):
        from packmul._base.internals import register_load_pre_hook

        register_load_pre_hook(model, unflatten_in_place)


def was_packed(model: nn.Module) -> bool:
    """Whether `mark_packed` has seen it. It may have been dequantized since."""
    from packmul._base.internals import load_pre_hooks_of

    hooks = (getattr(it, "hook", it) for it in load_pre_hooks_of(model).values())
    return unflatten_in_place in hooks


def unflatten_in_place(state_dict: dict[str, Any], *_: Any) -> None:
    """Pickled models name this hook, so it must keep its module and name."""
    from packmul.checkpoints.safetensors import flat, layout

    if any(map(layout.is_reserved, state_dict)):
        tensors = flat.unflatten(state_dict)
        state_dict.clear()
        state_dict.update(tensors)
