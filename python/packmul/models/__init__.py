"""Whole models with packed weights."""

from packmul.models.packing import quantize_model
from packmul.models.pretrained import from_pretrained
from packmul.models.report import QuantizationReport, WeightReport

__all__ = ["QuantizationReport", "WeightReport", "from_pretrained", "quantize_model"]
