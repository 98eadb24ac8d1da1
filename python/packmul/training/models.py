"""Training a whole model: preparing its linear layers, reusing their copies, and packing them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_post_hook

from packmul import Error, PackedTensor
from packmul._base.errors import prefixed
from packmul._base.internals import LOCAL_TENSOR
from packmul._base.tensors import DTYPES
from packmul._base.text import first_few
from packmul.checkpoints.resuming import mark_packed
from packmul.models.layers import is_experts, is_transposed
from packmul.models.patterns import LayerFilter, check_filter, passes_filter
from packmul.models.slots import check_is_module
from packmul.quantizers.scale_rules import pack
from packmul.training.layers import (
    ReusedCopies,
    TrainingLayer,
    is_under_fsdp,
    restore_class,
    set_recipe,
)
from packmul.training.linear import Quantizer, draw_seeds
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


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, prepared layers keep their weights' quantized copies between calls.

    Any optimizer's step or `load_state_dict` renews them. So does any other write that PyTorch
    counts, unless the layer is compiled. Do not write through `.data` within the block.
    Layers under FSDP2 keep nothing.
    """
    layers = _prepared_layers("reuse_weights", model).values()
    kept = {
        layer: ReusedCopies()
        for layer in layers
        if layer._reused is None and not is_under_fsdp(layer)
    }

    def forget(*_: object) -> None:
        for copies in kept.values():
            copies.forget()

    hook = register_optimizer_step_post_hook(forget)
    try:
        for layer, copies in kept.items():
            # Now rather than at first use, since a compiled layer can only read them.
            weight, recipe = layer.weight, layer.recipe
            copies.of(weight, Quantizer(recipe, draw_seeds(recipe, weight), layer.transposed))
            layer._reused = copies
        yield
    finally:
        hook.remove()
        for layer in kept:
            vars(layer).pop("_reused", None)


def finish_training(model: nn.Module) -> nn.Module:
    """Gives each prepared layer its own class back, and its forward copy as a packed weight.

    The model is changed in place, and returned. A layer whose recipe has no format for the weight
    keeps its float one, and so does an embedding that was tied to a prepared layer.

    Raises:
        packmul.Error: names the layer and the cause. The model is then unchanged.
    """
    layers = _prepared_layers("finish_training", model)
    packed: dict[object, nn.Parameter] = {}
    for name, layer in layers.items():
        if layer.recipe.weight is not None and _copy_key(layer) not in packed:
            with prefixed(f"cannot pack {name or 'the layer'} (the model is unchanged): "):
                packed[_copy_key(layer)] = nn.Parameter(_pack(layer), requires_grad=False)
    weights = {layer: packed.get(_copy_key(layer), layer.weight) for layer in layers.values()}
    for layer, weight in weights.items():
        layer.weight = weight
        restore_class(layer)
    _record_broken_tie(model)
    mark_packed(model)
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
        is_linear = isinstance(module, nn.Linear | nn.MultiheadAttention)
        is_candidate = is_linear or is_transposed(module) or is_experts(module)
        if not is_candidate or module in never_called or not passes_filter(filter, name, module):
            continue
        if reason := _obstacle(module):
            left_out.setdefault(reason, []).append(name or "the model")
        else:
            chosen.append(module)
    return chosen, left_out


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


def _prepared_layers(operation: str, model: nn.Module) -> dict[str, TrainingLayer]:
    check_is_module(operation, model)
    layers = {name: it for name, it in model.named_modules() if isinstance(it, TrainingLayer)}
    if not layers:
        raise Error(f"{operation}: the model has no prepared layer. Call prepare_training first.")
    return layers


def _copy_key(layer: TrainingLayer) -> object:
    """Equal for tied layers whose forward copies are."""
    return id(layer.weight), layer.transposed, layer.recipe.weight, layer.recipe.scale_rule


def _pack(layer: TrainingLayer) -> Tensor:
    if is_under_fsdp(layer) or hasattr(type(layer.weight), "device_mesh"):
        raise Error("it is sharded. Load the full state dict into a model that is not.")
    if type(layer.weight) is not nn.Parameter or layer.weight.is_meta:
        raise Error(
            "its weight is not an ordinary parameter with values. Remove any pruning or "
            "parametrization first."
        )
    master = layer.weight.detach().cpu()
    matrix = master.t() if layer.transposed else master
    weight = pack(matrix, str(layer.recipe.weight), layer.recipe.scale_rule).to(layer.weight.device)
    return weight.t() if layer.transposed else weight


def _record_broken_tie(model: Any) -> None:
    """transformers would otherwise give the head the float table again, on loading."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(getattr(head, "weight", None), PackedTensor):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
