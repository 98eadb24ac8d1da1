"""Moves a loaded model to where transformers' `device_map` says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from packmul import Error, PackedTensor

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


class ValueSize(NamedTuple):
    """Stands for a dtype where accelerate plans a device map, which reads only this."""

    itemsize: float


class Placement:
    def __init__(self, options: dict[str, Any]) -> None:
        """Takes its own from `options`, so that a mistake does not wait for the weights."""
        device_map = options.pop("device_map", None)
        if not isinstance(device_map, Mapping) and device_map not in _STRATEGIES:
            device_map = {"": "cpu" if device_map is None else device_map}
        check_device_map(device_map)
        for device in device_map.values() if isinstance(device_map, Mapping) else ():
            checked_device("device_map", device)
        self.device_map: str | Mapping[str, Any] = device_map
        self.max_memory = options.pop("max_memory", None)

    def apply(self, model: Any) -> None:
        device_map = self.device_map
        if isinstance(device_map, str):
            has_choice = self.max_memory or torch.accelerator.is_available()
            device_map = self._planned(model) if has_choice else {"": "cpu"}
            check_device_map(device_map)
        devices = {torch.device(device) for device in device_map.values()}
        if len(devices) > 1:
            from accelerate import dispatch_model

            dispatch_model(model, dict(device_map), skip_keys=model._skip_keys_device_placement)
        elif devices - {torch.device("cpu")}:
            model.to(*devices)

    def _planned(self, model: Any) -> Mapping[str, Any]:
        from accelerate.utils import get_balanced_memory, infer_auto_device_map

        packed = (it for it in model.named_parameters() if isinstance(it[1], PackedTensor))
        sizes = {name: ValueSize(weight.element_size()) for name, weight in packed}
        whole = list(model._no_split_modules or ())
        facts = {"no_split_module_classes": whole, "special_dtypes": sizes}
        memory = self.max_memory
        if self.device_map != "sequential":
            spares_first = self.device_map == "balanced_low_0"
            memory = get_balanced_memory(model, memory, low_zero=spares_first, **facts)
        planned: Mapping[str, Any] = infer_auto_device_map(model, memory, **facts)
        return planned


def check_device_map(device_map: object) -> None:
    for layer, device in device_map.items() if isinstance(device_map, Mapping) else ():
        if device == "disk":
            raise Error(
                f"device_map puts {repr(layer) if layer else 'the model'} on 'disk', whose "
                "offloading cannot hold packed weights. Allow more in max_memory, or choose a "
                "smaller format."
            )


def checked_device(option: str, device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"{option}: PyTorch cannot use the device {device!r} here: {cause}") from None
