"""Gives one layer's weight an adapter. A float weight is wrapped, bit for bit, to take one."""

from math import prod

import torch
from torch import Tensor, nn

from packmul import PackedTensor, quantize
from packmul._base.internals import parameters_of
from packmul._base.tensors import FLOAT_FORMATS
from packmul.models.layers import weight_names
from packmul.models.slots import Slot
from packmul.quantizers.fine_tunes import float32

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_VALUES_AT_ONCE = 1 << 22


def obstacle(module: nn.Module, *, needs_values: bool = True) -> str | None:
    """Why the layer cannot take an adapter, if it cannot."""
    weight = parameters_of(module).get("weight")
    if isinstance(module, _CONVOLUTIONS):
        is_matrix = module.groups == 1
    else:
        is_matrix = "weight" in weight_names(module) and getattr(weight, "ndim", 2) == 2
    if not is_matrix:
        return f"only a layer with one matrix takes an adapter, not this {type(module).__name__}"
    if weight is None or getattr(module, "max_norm", None) is not None:
        return "the layer computes or rewrites its weight on each call"
    if type(weight) not in (nn.Parameter, PackedTensor):
        return f"the weight is a {type(weight).__name__}"
    if weight.is_meta and needs_values:
        return "the weight has no values here; add a LoRA before offloading"
    if not isinstance(weight, PackedTensor) and weight.dtype not in FLOAT_FORMATS:
        return f"the weight is {weight.dtype}"
    return None


def slot_of(layer: str, module: nn.Module) -> Slot:
    return Slot(layer, module, "weight", module.get_parameter("weight"))


def matrix_shape(slot: Slot) -> tuple[int, int]:
    rows, *others = slot.matrix.shape
    return rows, prod(others)


def with_adapter(slot: Slot, name: str, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A new weight for the slot, which shares the old one's packed bytes."""
    matrix = slot.matrix
    if isinstance(matrix, PackedTensor):
        adapted = matrix.scaled(1)
    else:
        adapted = quantize(matrix.flatten(1), FLOAT_FORMATS[matrix.dtype])
    rows = adapted.flatten(1)
    assert isinstance(rows, PackedTensor)
    rows.add_adapter(name, down, up, scale)
    return slot.from_matrix(rows.view(matrix.shape))


def stands_for(slot: Slot, values: Tensor) -> bool:
    """Whether the slot's own weight is these values, or what quantizing them may have given."""
    weight, tolerance = slot.parameter.detach(), 0.02
    if weight.shape != values.shape or weight.is_meta:
        return weight.shape == values.shape
    if isinstance(weight, PackedTensor):
        # Somewhat more than the error of a row whose blocks each have one outlier.
        tolerance = max(tolerance, 2 ** (3 - weight._storage.format.bits))
        weight = weight.base()
    errors, sizes = [], []
    for rows in row_ranges(weight):
        theirs = float32(values[rows]).flatten(1)
        errors.append((float32(weight[rows]).flatten(1) - theirs).norm(dim=1))
        sizes.append(theirs.norm(dim=1))
    size = torch.cat(sizes)
    return bool((torch.cat(errors) <= tolerance * size.maximum(size.mean())).all())


def row_ranges(weight: Tensor) -> list[slice]:
    """Parts that are small enough to expand."""
    step = max(1, _VALUES_AT_ONCE // max(1, prod(weight.shape[1:])))
    return [slice(start, start + step) for start in range(0, len(weight), step)]
