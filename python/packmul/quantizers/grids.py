"""Tells the formats in which a way of rounding may choose other codes for the same scales."""

from packmul._native import Format


def has_grids(format: Format) -> bool:
    """Codebooks round several columns at once, and other codes would fill a sparse one's zeros."""
    return bool(format.levels) and not format.is_sparse
