"""What the quantizers of transformers and diffusers have in common."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from packmul import Error, PackedTensor
from packmul._native import InputFile
from packmul.checkpoints.resuming import mark_packed, was_packed
from packmul.checkpoints.safetensors import layout
from packmul.integrations.config import PackmulConfig
from packmul.models.packing import Packer
from packmul.models.placing import check_device_map
from packmul.models.slots import release_checkpoint, unpack_weights


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(it, PackedTensor) for it in chain(model.parameters(), model.buffers()))


def is_marked(model: nn.Module) -> bool:
    """Whether its configuration says that it is packed, or it was and has no other quantizer."""
    method = _method_of(model)
    return method == layout.METHOD or (method is None and was_packed(model))


def config_to_save(model: nn.Module) -> PackmulConfig:
    if (method := _method_of(model)) not in (None, layout.METHOD):
        name = getattr(method, "value", method)
        raise Error(f"cannot save a model with both packed weights and the quantizer {name!r}")
    config = _config_of(model)
    return config if isinstance(config, PackmulConfig) else PackmulConfig(None)


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Gives an object other attributes within the block. With None, it has none of that name."""
    held = vars(owner)
    before = {name: held.pop(name) for name in attributes if name in held}
    held.update({name: value for name, value in attributes.items() if value is not None})
    try:
        yield
    finally:
        for name in attributes:
            held.pop(name, None)
        held.update(before)


class QuantizerBase:
    """Goes before each library's own base class."""

    quantization_config: Any
    is_trainable = True
    is_compileable = True
    _packer: Packer | None = None
    _files: Sequence[InputFile] = ()

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        check_device_map(device_map)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        unpack_weights(model, dtype)
        return model

    def _watch(self, files: Iterable[str | os.PathLike[str]]) -> None:
        """The library maps them, and would not notice a write."""
        self._files = [InputFile(os.fsencode(file)) for file in files]

    def _will_pack(self, name: str) -> bool:
        return self._packer is not None and self._packer.expects(name)

    def _finish_loading(self, model: Any) -> None:
        if self._packer is not None:
            model.quantization_report = self._packer.finish(model)
        files, self._files, self._packer = self._files, (), None
        self.quantization_config = self.quantization_config.to_keep()
        # The flag only forbids: casts, training and compiling, all of which packed weights allow.
        model.is_quantized = False
        release_checkpoint(model)
        mark_packed(model)
        for file in files:
            file.require_unchanged()


def _config_of(model: nn.Module) -> object:
    return getattr(getattr(model, "config", None), "quantization_config", None)


def _method_of(model: nn.Module) -> object:
    config = _config_of(model)
    if isinstance(config, Mapping):
        return config.get("quant_method")
    return getattr(config, "quant_method", None)
