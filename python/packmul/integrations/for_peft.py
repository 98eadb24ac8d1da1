"""Keeps packed tensors out of PEFT's adapters, whose files must load without packmul.

Attaching, training and merging a LoRA need none of this. It concerns the whole layers that an
adapter may hold: those that it trains, such as a classifier, and the embedding saved beside its
factors. It also makes exact the products by which other kinds of adapter are merged.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from packmul import PackedTensor, precision


def plug_into(peft: Any) -> None:
    wrapper = peft.utils.other.ModulesToSaveWrapper
    wrapper.update = _with_float_copies(wrapper.update)
    collect = _with_float_values(peft.get_peft_model_state_dict)
    for module in (peft, peft.utils, peft.peft_model):
        module.get_peft_model_state_dict = collect
    # OFT and HRA multiply the weight by nearly the identity, whose small entries `fast` would lose.
    tuner = peft.tuners.tuners_utils.BaseTuner
    for name in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        if hasattr(tuner, name):
            setattr(tuner, name, precision("exact")(getattr(tuner, name)))


def _with_float_copies(update: Callable[..., None]) -> Callable[..., None]:
    """Trained values that were loaded into a packed copy would be rounded away."""

    @wraps(update)
    def update_and_unpack(self: Any, *args: Any, **kwargs: Any) -> None:
        update(self, *args, **kwargs)
        unpacked: dict[int, nn.Parameter] = {}
        for module in self.modules_to_save.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, PackedTensor):
                    plain = nn.Parameter(weight.dequantize().contiguous(), weight.requires_grad)
                    setattr(module, name, unpacked.setdefault(id(weight), plain))

    return update_and_unpack


def _with_float_values(collect: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    @wraps(collect)
    def collect_and_unpack(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {
            name: value.dequantize().contiguous() if isinstance(value, PackedTensor) else value
            for name, value in collect(*args, **kwargs).items()
        }

    return collect_and_unpack
