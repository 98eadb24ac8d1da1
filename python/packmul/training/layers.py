"""The linear layer that trains under a recipe.

A prepared layer is the same object with a subclass of its class, so its parameters, ties, hooks
and state dict stay as they are.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from packmul.models.layers import is_transposed
from packmul.training.products import draw_seeds, linear
from packmul.training.recipe import ROLES, Recipe


class TrainingLayer(nn.Module):
    """What a prepared layer's class has in front of its float class."""

    float_class: type[nn.Module]
    recipe: Recipe
    #: Whether the weight is [in, out].
    transposed: bool
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        seeds = draw_seeds(self.recipe) if self.training else None
        return linear(input, self.weight, self.bias, self.recipe, seeds, self.transposed)

    def __repr__(self) -> str:
        inputs, outputs = self.weight.shape if self.transposed else self.weight.shape[::-1]
        formats = ", ".join(f"{role}={getattr(self.recipe, role)}" for role in ROLES)
        return (
            f"{type(self).__name__}(in_features={inputs}, out_features={outputs}, "
            f"bias={self.bias is not None}, {formats})"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_layer, (self.float_class,), nn.Module.__getstate__(self)  # type: ignore[no-untyped-call]


def set_recipe(layer: nn.Module, recipe: Recipe) -> None:
    if not isinstance(layer, TrainingLayer):
        float_class: type = type(layer)
        layer.__class__ = _training_class(float_class)
    vars(layer).update(recipe=recipe, transposed=is_transposed(layer))


def restore_class(layer: TrainingLayer) -> None:
    del layer.recipe, layer.transposed
    layer.__class__ = layer.float_class  # type: ignore[assignment]


@cache
def _training_class(float_class: type) -> type[TrainingLayer]:
    name = f"Training{float_class.__name__}"
    return type(name, (TrainingLayer, float_class), {"float_class": float_class})


def _new_layer(float_class: type) -> TrainingLayer:
    return object.__new__(_training_class(float_class))
