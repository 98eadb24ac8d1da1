"""What runs in place of the functions of transformers' language models."""

from packmul.fusion.forward import decoder_forward, head_forward, layer_forward, multimodal_forward
from packmul.fusion.generation import assisted, sample

__all__ = [
    "assisted",
    "decoder_forward",
    "head_forward",
    "layer_forward",
    "multimodal_forward",
    "sample",
]
