"""What runs in place of the functions of the models that can be fused."""

from packmul.fusion.encoder_forward import encoder_forward, encoder_layer_forward
from packmul.fusion.forward import decoder_forward, head_forward, layer_forward, multimodal_forward
from packmul.fusion.generation import assisted, beam_search, sample
from packmul.fusion.kinds import block_forward, either_forward, either_layer_forward

__all__ = [
    "assisted",
    "beam_search",
    "block_forward",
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
