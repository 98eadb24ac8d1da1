"""The `quantization_config` that transformers and diffusers take."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from packmul import Error
from packmul.checkpoints.safetensors import layout
from packmul.models.packing import Packer
from packmul.models.patterns import LayerFilter
from packmul.models.plan import LayerFormats, ModelRecipe
from packmul.recipe.mixtures import name_with_options

try:
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError:  # diffusers works without transformers, and asks for no base class
    QuantizationConfigMixin = object  # type: ignore[assignment, misc]


class _Method(str, Enum):
    """diffusers reads a method's `value`."""

    PACKMUL = layout.METHOD


@dataclass(repr=False)
class PackmulConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack each weight as it is read, in transformers and diffusers.

    Args:
        format: a name from `packmul.formats()`, or a mixture such as "q4_k_m". A saved model's may
            be None, as its file says each weight's own.
        group_size, scaling, scale_dtype: its options, as in `quantize`. They become part of
            `format`.
        pure, filter, layer_formats: as in `quantize_model`. The filter is not saved.
        fuse: as in `quantize_model`. It is not saved.
        progress: whether to show packmul's progress on stderr, beside the library's own.
    """

    quant_method: Any = field(default=_Method.PACKMUL, init=False)
    format: str | None
    pure: bool = field(default=False, kw_only=True)
    group_size: int | None = field(default=None, kw_only=True, compare=False)
    scaling: str | None = field(default=None, kw_only=True, compare=False)
    scale_dtype: torch.dtype | None = field(default=None, kw_only=True, compare=False)
    filter: LayerFilter | None = field(default=None, kw_only=True)
    layer_formats: LayerFormats | None = field(default=None, kw_only=True)
    fuse: bool = field(default=True, kw_only=True, compare=False)
    progress: bool = field(default=False, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        options = self.group_size, self.scaling, self.scale_dtype
        self.format = name_with_options(self.format, *options)
        if self.pure or (self.format, self.filter, self.layer_formats) != (None, None, None):
            self.recipe()

    def recipe(self) -> ModelRecipe:
        if self.format is None:
            raise Error("PackmulConfig needs a format to pack a model in, such as 'q4_k'")
        return ModelRecipe(self.format, self.filter, self.layer_formats, pure=self.pure)

    def packer(self, model: torch.nn.Module, maybe_tied: Collection[str] = ()) -> Packer:
        return Packer(model, self.recipe(), maybe_tied, progress=self.progress)

    def to_keep(self) -> PackmulConfig:
        """For a loaded model, which a function would keep from being pickled."""
        return PackmulConfig(self.format, pure=self.pure, layer_formats=self.layer_formats)

    def to_dict(self) -> dict[str, Any]:
        settings = {"quant_method": layout.METHOD, "version": layout.VERSION, "format": self.format}
        # The first match counts, and config.json has its keys sorted.
        patterns = [list(pair) for pair in (self.layer_formats or {}).items()]
        options = {"pure": self.pure, "layer_formats": patterns}
        return settings | {key: value for key, value in options.items() if value}

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        try:
            layout.check_version(config_dict.get("version", layout.VERSION))
            patterns = dict(config_dict.get("layer_formats") or {})
            pure = config_dict.get("pure", False)
            config = cls(config_dict.get("format"), pure=pure, layer_formats=patterns or None)
        except (TypeError, ValueError) as error:
            raise Error(f"cannot use the model's quantization_config: {error}") from error
        return (config, kwargs) if return_unused_kwargs else config

    def __repr__(self) -> str:
        return f"PackmulConfig {json.dumps(self.to_dict(), indent=2)}"
