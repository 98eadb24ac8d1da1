"""One quantization of the weights for all micro-batches of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from packmul.training.layers import ReusedCopies, is_under_fsdp, training_layers
from packmul.training.linear import draw_seeds


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, prepared layers keep their weights' quantized copies between calls.

    Any optimizer's step or `load_state_dict` renews them. So does any other write that PyTorch
    counts, unless the layer is compiled. Do not write through `.data` within the block.
    Layers under FSDP2 keep nothing.
    """
    layers = training_layers("reuse_weights", model).values()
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
            copies.of(weight, recipe, draw_seeds(recipe, weight), layer.transposed)
            layer._reused = copies
        yield
    finally:
        hook.remove()
        for layer in kept:
            vars(layer).pop("_reused", None)
