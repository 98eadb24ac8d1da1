"""The linear layer that trains under a recipe.

A prepared layer is the same object with a subclass of its class, so its parameters, ties, hooks
and state dict stay as they are.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from packmul._base.events import FIRST_PREPARED_LAYER, announce
from packmul._base.internals import IS_UNDER_FSDP, version_of
from packmul.models.layers import is_transposed
from packmul.training.linear import Quantizer, WeightCopies, draw_seeds, linear
from packmul.training.recipe import ROLES, Recipe


class ReusedCopies:
    """A weight's quantized copies, kept from one call of its layer to the next."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._copies: WeightCopies | None = None
        self._weight: Tensor | None = None
        self._stamp = 0, 0

    def of(self, weight: Tensor, quantizer: Quantizer) -> WeightCopies | None:
        """None if the layer must quantize for itself."""
        # A graph can neither read a version counter nor, inside a checkpoint, keep anything.
        if torch.compiler.is_compiling():
            return self._copies if weight is self._weight else None
        if type(weight) not in (nn.Parameter, Tensor) or weight.is_inference():
            return None
        stamp = version_of(weight), weight.data_ptr()
        if weight is not self._weight or stamp != self._stamp:
            self.forget()
            with torch.inference_mode(False):  # autograd will not save an inference tensor
                self._copies = quantizer.weight_copies(weight, forward=True, backward=True)
            self._weight, self._stamp = weight, stamp
        return self._copies


class TrainingLayer(nn.Module):
    """What a prepared layer's class has in front of its float class."""

    float_class: type[nn.Module]
    recipe: Recipe
    #: Whether the weight is [in, out].
    transposed: bool
    weight: Tensor
    bias: Tensor | None
    _reused: ReusedCopies | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight, recipe, reused = self.weight, self.recipe, None
        seeds = draw_seeds(recipe, weight) if self.training else None
        quantizer = Quantizer(recipe, seeds, self.transposed)
        if self._reused is not None and (self.training or not recipe.is_stochastic("weight")):
            reused = self._reused.of(weight, quantizer)
        return linear(input, weight, self.bias, quantizer, reused)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        if self._reused is not None:
            self._reused.forget()  # a compiled layer would not notice
        super()._load_from_state_dict(*arguments)

    def __repr__(self) -> str:
        inputs, outputs = self.weight.shape if self.transposed else self.weight.shape[::-1]
        formats = ", ".join(f"{role}={getattr(self.recipe, role)}" for role in ROLES)
        return (
            f"{type(self).__name__}(in_features={inputs}, out_features={outputs}, "
            f"bias={self.bias is not None}, {formats})"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = nn.Module.__getstate__(self)
        state.pop("_reused", None)
        return _new_layer, (self.float_class,), state


def set_recipe(layer: nn.Module, recipe: Recipe) -> None:
    if not isinstance(layer, TrainingLayer):
        float_class: type = type(layer)
        layer.__class__ = _training_class(float_class)
    elif layer._reused is not None:
        layer._reused.forget()
    vars(layer).update(recipe=recipe, transposed=is_transposed(layer))


def is_under_fsdp(layer: nn.Module) -> bool:
    """Its weight may then be a buffer that FSDP refills or drops unnoticed."""
    return getattr(layer, IS_UNDER_FSDP, False)


def restore_class(layer: TrainingLayer) -> None:
    for name in ("recipe", "transposed", "_reused"):
        vars(layer).pop(name, None)
    layer.__class__ = layer.float_class  # type: ignore[assignment]


@cache
def _training_class(float_class: type) -> type[TrainingLayer]:
    announce(FIRST_PREPARED_LAYER)
    name = f"Training{float_class.__name__}"
    return type(name, (TrainingLayer, float_class), {"float_class": float_class})


def _new_layer(float_class: type) -> TrainingLayer:
    return object.__new__(_training_class(float_class))
