"""Tells the weights that lie below the range of a format's float16 scales."""

from torch import Tensor

from packmul._native import Format
from packmul._storage.near_grid import middle_rows, rounded
from packmul.quantizers.fine_tunes import float32

#: It has the range of float32.
FORMAT = "bf16"
MORE_BITS = "weights that are too small for float16 scales"

# No format's scales are coarse for a weight that peaks higher.
_LEAST_SAFE_PEAK = 2**-8
_HARMLESS_ERROR = 0.01


def is_too_small(weight: Tensor, format: str) -> bool:
    """Whether some of its rows have twice the error that a larger copy of them has."""
    info, rows = Format(format), float32(middle_rows(weight))
    if not rows.numel() or not 0 < (peak := rows.abs().max()) < _LEAST_SAFE_PEAK:
        return False
    larger = rows / peak
    error, usual = (
        (it - larger).norm() for it in (rounded(rows, info) / peak, rounded(larger, info))
    )
    return bool(error > max(2 * usual, _HARMLESS_ERROR * larger.norm()))
