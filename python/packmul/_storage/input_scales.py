"""A scale for each input channel, by which the stored values are divided.

Like the other additions it counts the stored values in row order: value i has entry i % its length.
"""

import torch
from torch import Tensor

from packmul._base.tensors import as_numbers
from packmul._native import Error
from packmul._storage.geometry import Geometry

# Within these, a scale and its reciprocal are both normal numbers.
_LEAST, _MOST = 2.0**-126, 2.0**126


def checked(operation: str, scale: object, columns: int) -> Tensor:
    """A float32 copy with a value for each column."""
    if isinstance(scale, Tensor) and scale.is_meta:
        raise Error(f"{operation}: the input scale is on the meta device, and so has no values.")
    given = as_numbers(operation, "the input scale", scale)
    if given.is_complex() or given.numel() not in (1, columns) or given.shape[:-1].numel() > 1:
        raise Error(
            f"{operation}: the input scale is one real number, or one for each of the {columns} "
            f"input channels, not {given.dtype} of shape {list(given.shape)}."
        )
    values = given.float().reshape(-1).expand(columns)
    if not (is_usable := (values >= _LEAST) & (values <= _MOST)).all():
        channel = int(is_usable.int().argmin())
        raise Error(
            f"{operation}: the input scale must be positive and finite in float32, but channel "
            f"{channel} has {values[channel].item():g}."
        )
    with torch.inference_mode(False):
        return values.clone(memory_format=torch.contiguous_format)


def of_columns(scale: Tensor, view: Geometry) -> Tensor | None:
    """The scale along the view's last dimension, if all of its rows have the same."""
    if view.in_rows(len(scale)) is None:
        return None
    first, count = view.offset % len(scale), view.columns
    return scale if count == len(scale) else scale[first : first + count]


def of_values(scale: Tensor, view: Geometry) -> Tensor:
    """The scale of each of the view's values, or what broadcasts to that."""
    if (along := of_columns(scale, view)) is not None:
        return along if view.shape else along[0]
    (_, rows, column, columns), inner = view.crop(len(scale), block=1)
    return scale[column : column + columns].repeat(rows).as_strided(*inner)
