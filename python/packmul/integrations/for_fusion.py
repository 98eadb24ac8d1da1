"""What runs in place of the functions of the models that can be fused."""

from typing import Any

from packmul.fusion.calls import Forward
from packmul.fusion.encoder_forward import encoder_forward, encoder_layer_forward
from packmul.fusion.forward import decoder_forward, head_forward, layer_forward, multimodal_forward
from packmul.fusion.generation import assisted, beam_search, sample

__all__ = [
    "assisted",
    "beam_search",
    "decoder_forward",
    "either_forward",
    "either_layer_forward",
    "encoder_forward",
    "encoder_layer_forward",
    "head_forward",
    "layer_forward",
    "multimodal_forward",
    "sample",
]


def either_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    """T5 has one class for its encoder and its decoder, and one for the layers of both."""
    forward = decoder_forward if self.is_decoder else encoder_forward
    return forward(original, self, *args, **kwargs)


def either_layer_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    forward = layer_forward if self.is_decoder else encoder_layer_forward
    return forward(original, self, *args, **kwargs)
