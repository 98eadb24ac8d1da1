"""Marks the decoders that are to run fused. `packmul.fusion` builds their programs on first use."""

from collections.abc import Iterator

from torch import nn

from packmul._base.fused_classes import FUSED_CLASSES
from packmul.tensor import PackedTensor

#: A decoder's attribute: False if the user has turned fusing off, else True or its programs.
MARK = "_packmul_fused"
_DECODERS = {decoder for decoder, _, _ in FUSED_CLASSES.values()}


def set_fused(model: nn.Module, is_fused: bool | None = None) -> None:
    """None fuses all that the user has not turned off."""
    for _, decoder in decoders(model):
        state = vars(decoder)
        if not any(isinstance(it, PackedTensor) for it in decoder.parameters()):
            continue
        if is_fused is None:
            state.setdefault(MARK, True)
        else:
            state[MARK] = is_fused and (state.get(MARK) or True)


def decoders(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, it in model.named_modules():
        if type(it).__name__ in _DECODERS and type(it).__module__.startswith("transformers."):
            yield name, it
