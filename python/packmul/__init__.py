"""Keeps quantized weights packed and multiplies them as they are.

Importing this package does not import PyTorch: the names that need it load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from packmul import _native, _unpickling, integrations
from packmul._backends import backend, backends
from packmul._base.fallbacks import fallbacks, set_fallbacks
from packmul._base.formats import format_info, formats
from packmul._base.imports import after_import, lazy_names
from packmul._base.precision import precision, set_precision
from packmul._base.warnings import DeltaWarning, FallbackWarning
from packmul._native import Error

if TYPE_CHECKING:
    from packmul.blocks import dequantize, from_blocks, to_blocks
    from packmul.checkpoints import load, save
    from packmul.codes import from_codes, to_codes
    from packmul.converter.job import convert
    from packmul.fusion.report import FusionReport, fuse
    from packmul.integer import int8_codes, uint8_linear
    from packmul.integrations.config import PackmulConfig
    from packmul.lora import (
        BakeReport,
        LoraWarning,
        add_lora,
        bake_lora,
        list_loras,
        remove_lora,
        rescale_lora,
    )
    from packmul.models import QuantizationReport, load_into, load_tokenizer, skeleton
    from packmul.pretrained import from_pretrained
    from packmul.quantizers import quantize
    from packmul.quantizing import quantize_model
    from packmul.sparse import sparsify
    from packmul.tensor import PackedTensor
    from packmul.training import finish_training, prepare_training

__version__ = _native.version
__all__ = [
    "BakeReport",
    "DeltaWarning",
    "Error",
    "FallbackWarning",
    "FusionReport",
    "LoraWarning",
    "PackedTensor",
    "PackmulConfig",
    "QuantizationReport",
    "add_lora",
    "backend",
    "backends",
    "bake_lora",
    "convert",
    "dequantize",
    "fallbacks",
    "finish_training",
    "format_info",
    "formats",
    "from_blocks",
    "from_codes",
    "from_pretrained",
    "fuse",
    "int8_codes",
    "list_loras",
    "load",
    "load_into",
    "load_tokenizer",
    "precision",
    "prepare_training",
    "quantize",
    "quantize_model",
    "remove_lora",
    "rescale_lora",
    "save",
    "set_fallbacks",
    "set_precision",
    "skeleton",
    "sparsify",
    "to_blocks",
    "to_codes",
    "uint8_linear",
]

_LAZY_PACKAGES = ("calibration", "checkpoints", "compat", "training")
_LAZY_NAMES = {
    "blocks": ["dequantize", "from_blocks", "to_blocks"],
    "checkpoints": ["load", "save"],
    "codes": ["from_codes", "to_codes"],
    "converter.job": ["convert"],
    "fusion.report": ["FusionReport", "fuse"],
    "integer": ["int8_codes", "uint8_linear"],
    "integrations.config": ["PackmulConfig"],
    "lora": [
        "BakeReport",
        "LoraWarning",
        "add_lora",
        "bake_lora",
        "list_loras",
        "remove_lora",
        "rescale_lora",
    ],
    "models": ["QuantizationReport", "load_into", "load_tokenizer", "skeleton"],
    "pretrained": ["from_pretrained"],
    "quantizers": ["quantize"],
    "quantizing": ["quantize_model"],
    "sparse": ["sparsify"],
    "tensor": ["PackedTensor"],
    "training": ["finish_training", "prepare_training"],
}
__getattr__ = lazy_names(__name__, _LAZY_NAMES, _LAZY_PACKAGES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY_PACKAGES})


_unpickling.allow_in_torch_load()
# An exported program names our operators.
after_import("torch._export.serde.serialize", lambda _: import_module("packmul._storage.operators"))
integrations.register_on_import()
