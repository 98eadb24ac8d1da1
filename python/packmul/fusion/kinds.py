"""Which kind of programs each class gets."""

from typing import Any

from packmul.fusion import resnets
from packmul.fusion.blocks import Block
from packmul.fusion.calls import Forward, by_name, is_observed
from packmul.fusion.diffusion_blocks import BasicBlock, FluxBlock, FluxSingleBlock, Sd3Block
from packmul.fusion.encoder_families import ENCODERS
from packmul.fusion.marks import Fusion, fusion_of
from packmul.fusion.seq2seq_families import SEQ2SEQ

#: By the name of the class. `_base/fused_classes.py` lists the same.
BLOCKS: dict[str, type[Block]] = {
    "BasicTransformerBlock": BasicBlock,
    "FluxSingleTransformerBlock": FluxSingleBlock,
    "FluxTransformerBlock": FluxBlock,
    "JointTransformerBlock": Sd3Block,
    "ResNetModel": resnets.Model,
    "ResNetStage": resnets.Stage,
}


def kind_of(module: Any) -> type[Fusion]:
    if (name := type(module).__name__) in BLOCKS:
        return BLOCKS[name]
    # These import transformers, which a user of diffusers need not have.
    from packmul.fusion.encoder_programs import EncoderPrograms
    from packmul.fusion.programs import Programs

    is_decoder = name not in ENCODERS or (name in SEQ2SEQ and module.is_decoder)
    return Programs if is_decoder else EncoderPrograms


def block_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    kind = BLOCKS.get(type(self).__name__)
    block = None if kind is None or is_observed() else fusion_of(self, kind)
    if block is not None and block.reason is None:
        arguments = by_name(original, args, kwargs)
        is_valid = len(arguments) == len(args) + len(kwargs)
        if is_valid and (result := block.run(self, arguments)) is not None:
            return result
    return original(self, *args, **kwargs)
