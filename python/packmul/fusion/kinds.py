"""Which kind of programs each class gets."""

from typing import Any

from packmul.fusion import resnets
from packmul.fusion.blocks import Block
from packmul.fusion.calls import Forward, by_name, is_observed
from packmul.fusion.encoder_families import ENCODERS
from packmul.fusion.encoder_forward import encoder_forward, encoder_layer_forward
from packmul.fusion.encoder_programs import EncoderPrograms
from packmul.fusion.forward import decoder_forward, layer_forward
from packmul.fusion.marks import Fusion, fusion_of
from packmul.fusion.programs import Programs
from packmul.fusion.seq2seq_families import SEQ2SEQ

#: By the name of the class. `_base/fused_classes.py` lists the same.
BLOCKS: dict[str, type[Block]] = {
    "ResNetModel": resnets.Model,
    "ResNetStage": resnets.Stage,
}


def kind_of(module: Any) -> type[Fusion]:
    name = type(module).__name__
    if name in SEQ2SEQ and name in ENCODERS and module.is_decoder:
        return Programs
    return BLOCKS.get(name) or (EncoderPrograms if name in ENCODERS else Programs)


def either_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    """T5 has one class for its encoder and its decoder, and one for the layers of both."""
    forward = decoder_forward if self.is_decoder else encoder_forward
    return forward(original, self, *args, **kwargs)


def either_layer_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    forward = layer_forward if self.is_decoder else encoder_layer_forward
    return forward(original, self, *args, **kwargs)


def block_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    kind = BLOCKS.get(type(self).__name__)
    block = None if kind is None or is_observed() else fusion_of(self, kind)
    if block is not None and block.reason is None:
        arguments = by_name(original, args, kwargs)
        is_valid = len(arguments) == len(args) + len(kwargs)
        if is_valid and (result := block.run(self, arguments)) is not None:
            return result
    return original(self, *args, **kwargs)
