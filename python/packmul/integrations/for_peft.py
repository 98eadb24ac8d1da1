"""Keeps packed tensors out of PEFT's adapters, whose files must load without packmul.

Attaching, training and merging a LoRA need none of this. It concerns the whole layers that an
adapter may hold: those that it trains, such as a classifier, and the embedding saved beside its
factors. It also makes exact the products by which other kinds of adapter are merged.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from packmul import PackedTensor, precision


def merge(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """OFT and HRA multiply the weight by nearly the identity, whose small entries `fast` loses."""
    with precision("exact"):
        return original(*args, **kwargs)


def copy_module(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Trained values that were loaded into a packed copy would be rounded away."""
    original(self, *args, **kwargs)
    unpacked: dict[int, nn.Parameter] = {}
    for module in self.modules_to_save.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, PackedTensor):
                plain = nn.Parameter(weight.dequantize().contiguous(), weight.requires_grad)
                setattr(module, name, unpacked.setdefault(id(weight), plain))


def state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {
        name: value.dequantize().contiguous() if isinstance(value, PackedTensor) else value
        for name, value in original(*args, **kwargs).items()
    }
