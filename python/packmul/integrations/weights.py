"""What the quantizers of transformers and diffusers have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

from torch import nn

from packmul import Error, PackedTensor
from packmul.checkpoints.resuming import mark_packed, was_packed
from packmul.checkpoints.safetensors import layout
from packmul.integrations.config import PackmulConfig
from packmul.models.slots import release_checkpoint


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


def finish_loading(model: nn.Module) -> None:
    # The flag only forbids: casts, training and compiling, all of which packed weights allow.
    model.is_quantized = False  # type: ignore[assignment]
    release_checkpoint(model)
    mark_packed(model)


def _config_of(model: nn.Module) -> object:
    return getattr(getattr(model, "config", None), "quantization_config", None)


def _method_of(model: nn.Module) -> object:
    config = _config_of(model)
    if isinstance(config, Mapping):
        return config.get("quant_method")
    return getattr(config, "quant_method", None)
