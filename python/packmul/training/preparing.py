"""Gives a model's linear layers a recipe."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from packmul import Error, PackedTensor
from packmul._base.internals import LOCAL_TENSOR
from packmul._base.tensors import DTYPES
from packmul._base.text import first_few
from packmul.models.layers import is_experts, is_transposed
from packmul.models.patterns import LayerFilter, check_filter, passes_filter
from packmul.models.slots import check_is_module
from packmul.training.layers import TrainingLayer, set_recipe
from packmul.training.recipe import RecipeLike, as_recipe


def prepare_training(
    model: nn.Module,
    recipe: RecipeLike,
    *,
    scale_rule: str | None = None,
    stochastic: bool | str | Sequence[str] | None = None,
    filter: LayerFilter | None = None,
) -> nn.Module:
    """Makes linear layers compute their output and both gradients from quantized operands.

    The model is changed in place, and returned. Its parameters stay as they are. Another call
    replaces the recipe of the layers that it selects.

    Args:
        recipe: a format's name, or a `Recipe`, dict or tuple with one for each of weight,
            activation and gradient. None there means full precision.
        scale_rule, stochastic: replace those of the `Recipe`.
        filter: called with a layer's name and module; a false result leaves the layer as it is.

    Raises:
        packmul.Error: names the cause. The model is then unchanged.
    """
    check_is_module("prepare_training", model)
    check_filter(filter)
    recipe = as_recipe(recipe)
    if scale_rule is not None:
        recipe = replace(recipe, scale_rule=scale_rule)
    if stochastic is not None:
        recipe = replace(recipe, stochastic=stochastic)
    chosen, left_out = _select(model, filter)
    reasons = "; ".join(f"{first_few(names, 1)}: {reason}" for reason, names in left_out.items())
    if not chosen:
        raise Error(f"prepare_training found no linear layer to prepare. {reasons}".strip())
    if left_out:
        warnings.warn(f"prepare_training leaves these as they are. {reasons}", stacklevel=2)
    for layer in chosen:
        set_recipe(layer, recipe)
    _avoid_fused_encoders(model)
    return model


def _avoid_fused_encoders(model: nn.Module) -> None:
    """In evaluation, PyTorch's would multiply by the master weights without calling the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(it, TrainingLayer) for it in module.modules()):
            is_stack = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)


def _select(
    model: nn.Module, filter: LayerFilter | None
) -> tuple[list[nn.Module], dict[str, list[str]]]:
    """The layers to prepare, and the names of those that cannot be, by reason."""
    attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    never_called = {attention.out_proj for attention in attentions}
    chosen: list[nn.Module] = []
    left_out: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        is_candidate = _is_candidate(module) and module not in never_called
        if not is_candidate or not passes_filter(filter, name, module):
            continue
        if reason := _obstacle(module):
            left_out.setdefault(reason, []).append(name or "the model")
        else:
            chosen.append(module)
    return chosen, left_out


def _is_candidate(module: nn.Module) -> bool:
    is_linear = isinstance(module, nn.Linear | nn.MultiheadAttention)
    return is_linear or is_transposed(module) or is_experts(module)


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, TrainingLayer):
        return None
    if isinstance(layer, nn.MultiheadAttention) or is_experts(layer):
        return f"{type(layer).__name__} multiplies without calling a linear layer"
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    if "forward" in vars(layer) or not (owner is nn.Linear or owner.__name__ == "Conv1D"):
        return "it has its own forward"
    if parametrize.is_parametrized(layer):
        return "it is parametrized"
    if nn.parameter.is_lazy(layer.weight):
        return "it is not initialized yet"
    if isinstance(getattr(layer.weight, LOCAL_TENSOR, layer.weight), PackedTensor):
        return "its weight is packed already"
    if layer.weight.dtype not in DTYPES:
        return f"{layer.weight.dtype} is not float32, bfloat16 or float16"
    return None
