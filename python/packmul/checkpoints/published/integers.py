"""Integer codes, as several schemes have them."""

import numpy as np

from packmul._native import Error
from packmul.checkpoints.published.layer import Blocks, Codes
from packmul.checkpoints.safetensors.table import Bytes, Entry, Floats

BIT_WIDTHS = (2, 3, 4, 8)


def group_length(group_size: int, columns: int) -> int:
    return columns if group_size == -1 else min(group_size, columns)


def in_groups(
    codes: Bytes,
    scales: Floats,
    scale_kind: str,
    zero_points: Bytes,
    length: int,
    group_of_column: Entry | None = None,
) -> Codes:
    """Unsigned codes. With act-order, the columns of each group are brought together."""
    columns, order = codes.shape[1], None
    if group_of_column is not None:
        groups, in_order = group_of_column.read_indices(), np.arange(columns) // length
        if not np.array_equal(groups, in_order):
            order = np.argsort(groups, kind="stable")
            if not np.array_equal(groups[order], in_order):
                raise Error(f"{group_of_column.where} does not give each group {length} columns")
            codes = codes.take(order, axis=1)
    options = {"group_size": -1 if length == columns else length}
    return Codes(codes, scales, scale_kind, options, zero_points, order)


def scaled_rows(codes: Bytes, scales: Floats) -> Blocks:
    """Signed bytes with a scale for each row, or one for all, as the format int8."""
    rows = np.empty((len(codes), 4 + codes.shape[1]), np.uint8)
    rows[:, :4] = scales.astype("<f4").reshape(-1, 1).view(np.uint8)
    rows[:, 4:] = codes
    return Blocks(rows, codes.shape)
