"""Learns from sample inputs which rounding errors matter to a model."""

from packmul.calibration.driver import measure_importance
from packmul.calibration.imatrix import load_importance, save_importance

__all__ = ["load_importance", "measure_importance", "save_importance"]
