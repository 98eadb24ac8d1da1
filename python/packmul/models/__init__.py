"""Whole models with packed weights."""

from packmul.models.loading.filling import LoadReport
from packmul.models.loading.into import load_into
from packmul.models.report import QuantizationReport, WeightReport
from packmul.models.sizing import skeleton
from packmul.models.tokenizers import load_tokenizer

__all__ = [
    "LoadReport",
    "QuantizationReport",
    "WeightReport",
    "load_into",
    "load_tokenizer",
    "skeleton",
]
