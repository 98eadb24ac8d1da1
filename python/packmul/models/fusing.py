"""Marks the modules that are to run fused. `packmul.fusion` builds their programs on first use."""

from collections.abc import Iterator

from torch import nn

from packmul._base.fused_classes import (
    FUSED_BLOCKS,
    FUSED_CLASSES,
    FUSED_ENCODERS,
    FUSED_SEQ2SEQ,
    modeling,
)
from packmul.tensor import PackedTensor

#: A module's attribute: False if the user has turned fusing off, else True or its programs.
MARK = "_packmul_fused"
_CLASSES = {
    (modeling(family), names[0])
    for table in (FUSED_CLASSES, FUSED_ENCODERS, FUSED_SEQ2SEQ)
    for family, names in table.items()
} | {(home, name) for home, names in FUSED_BLOCKS.items() for name in names}


def set_fused(model: nn.Module, is_fused: bool | None = None) -> None:
    """None fuses all that the user has not turned off."""
    for _, part in fusable_parts(model):
        state = vars(part)
        if not any(isinstance(it, PackedTensor) for it in part.parameters()):
            continue
        if is_fused is None:
            state.setdefault(MARK, True)
        else:
            state[MARK] = is_fused and (state.get(MARK) or True)


def fusable_parts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, it in model.named_modules():
        if (type(it).__module__, type(it).__name__) in _CLASSES:
            yield name, it
