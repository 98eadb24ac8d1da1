"""The steps that transformers' loader runs on each weight.

They are apart from the quantizer, which is registered while that loader is still being imported.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from packmul import Error, PackedTensor
from packmul.checkpoints.safetensors import flat, layout
from packmul.models.packing import Packer

OnError = Callable[[Error], None]

# Every key ends in one of these, and what is left is its weight's name.
_SUFFIXES = {f"{re.escape(it)}$": it for it in (layout.SUFFIX, *layout.PART_SUFFIXES.values())}


class Pack(ConversionOps):
    def __init__(self, packer: Packer, on_error: OnError) -> None:
        self._packer = packer
        self._on_error = on_error

    def convert(self, input_dict: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        result = {}
        for name, given in input_dict.items():
            values = given[0] if isinstance(given, list) else given
            try:
                result[name] = self._packer.receive(name, values)
            except Error as error:
                self._on_error(error)
                result[name] = values
        return result


class Assemble(ConversionOps):
    """Makes a weight of its stored parts, and passes a plain tensor on."""

    def __init__(self, on_error: OnError) -> None:
        self._on_error = on_error
        self.dtype: torch.dtype | None = None

    def convert(self, input_dict: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        name, model = options["full_layer_name"], options["model"]
        parts = {name + _SUFFIXES[pattern]: given[0] for pattern, given in input_dict.items()}
        if name + layout.SUFFIX not in parts:
            return {name: self._cast(parts[name])}
        place = model.get_parameter_or_buffer(name)
        try:
            weight = self._cast(flat.unflatten(parts)[name])
        except Error as error:
            self._on_error(error)
            return {name: place}
        is_frozen = isinstance(place, nn.Parameter) and isinstance(weight, PackedTensor)
        return {name: nn.Parameter(weight, requires_grad=False) if is_frozen else weight}

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if self.dtype and tensor.is_floating_point() else tensor


def assembling_converter(on_error: OnError) -> WeightConverter:
    return WeightConverter(list(_SUFFIXES), "", [Assemble(on_error)])


def is_renaming(conversion: object) -> bool:
    return isinstance(conversion, WeightRenaming)
