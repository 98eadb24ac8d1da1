"""Whole models with packed weights."""

from packmul.models.loading.filling import LoadReport
from packmul.models.loading.into import load_into
from packmul.models.packing import quantize_model
from packmul.models.pretrained import from_pretrained, load_tokenizer
from packmul.models.report import QuantizationReport, WeightReport
from packmul.models.sizing import skeleton

__all__ = [
    "LoadReport",
    "QuantizationReport",
    "WeightReport",
    "from_pretrained",
    "load_into",
    "load_tokenizer",
    "quantize_model",
    "skeleton",
]
