"""From a model in training to one with packed weights, without rounding anything again."""

from typing import Any

from torch import Tensor, nn

from packmul import Error, PackedTensor
from packmul._base.errors import prefixed
from packmul.checkpoints.resuming import mark_packed
from packmul.quantizers.scale_rules import pack
from packmul.training.layers import TrainingLayer, is_under_fsdp, restore_class, training_layers


def finish_training(model: nn.Module) -> nn.Module:
    """Gives each prepared layer its own class back, and its forward copy as a packed weight.

    The model is changed in place, and returned. A layer whose recipe has no format for the weight
    keeps its float one, and so does an embedding that was tied to a prepared layer.

    Raises:
        packmul.Error: names the layer and the cause. The model is then unchanged.
    """
    layers = training_layers("finish_training", model)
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
