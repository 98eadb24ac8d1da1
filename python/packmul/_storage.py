"""The packed matrix behind a tensor and its views."""

from ctypes import c_float
from math import isfinite, nan, prod
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from packmul import _kernels
from packmul._geometry import Geometry, Rectangle
from packmul._native import Error, Format, Weight

_TILE_ALIGNMENT = 64

#: What tiles do not say about themselves: format, rows, columns and scale.
Header = tuple[Format, int, int, float]

# A pickler or unpickler keeps each tensor of blocks alive until it has finished.
_being_saved: WeakValueDictionary[tuple[Weight, Rectangle], torch.Tensor] = WeakValueDictionary()
_being_loaded = WeakTensorKeyDictionary()


class Storage:
    """Tiles never change, so any number of storages may share them. To write to a tensor is to
    give its storage other tiles, which all of the tensor's views then see."""

    __slots__ = ("columns", "format", "rows", "scale", "tiles", "weight")

    def __init__(self, tiles: torch.Tensor, header: Header, weight: Weight | None) -> None:
        self.tiles = tiles
        self.format, self.rows, self.columns, self.scale = header
        self.weight = weight  # None unless the tiles are in this process's memory

    @staticmethod
    def of_weight(weight: Weight) -> "Storage":
        with torch._C._DisableTorchDispatch():
            tiles = torch.from_numpy(weight.tiles())
        return Storage(tiles, (weight.format, weight.rows, weight.columns, weight.scale), weight)

    @staticmethod
    def of_tiles(tiles: torch.Tensor, header: Header) -> "Storage":
        weight = None
        if _kernels.is_plain(tiles):
            if not tiles.is_contiguous() or tiles.data_ptr() % _TILE_ALIGNMENT != 0:
                tiles = tiles.clone(memory_format=torch.contiguous_format)
            weight = Weight.from_tiles(tiles.numpy(), *header[:3]).scaled(header[3])
        return Storage(tiles, header, weight)

    @property
    def header(self) -> Header:
        return self.format, self.rows, self.columns, self.scale

    def snapshot(self) -> "Storage":
        """The same values, which later writes to either storage do not carry to the other."""
        return Storage(self.tiles, self.header, self.weight)

    def with_scale(self, scale: float) -> "Storage":
        return Storage.of_tiles(self.tiles, (self.format, self.rows, self.columns, scale))

    def to(self, device: torch.device) -> "Storage":
        if device == self.tiles.device:
            return self.snapshot()
        if self.tiles.is_meta:
            raise Error(f"to: a packed tensor on meta has no data to move to {device}.")
        return Storage.of_tiles(self.tiles.to(device), self.header)

    def take_values_of(self, other: "Storage") -> None:
        self.tiles, self.weight = other.tiles, other.weight
        self.format, self.rows, self.columns, self.scale = other.header

    def is_filled_by(self, geometry: Geometry) -> bool:
        """Whether the view is all of the values, in their order."""
        return prod(geometry.shape) == self.rows * self.columns and geometry.is_run()

    def readable(self, operation: str) -> Weight:
        if self.weight is not None:
            return self.weight
        if self.tiles.is_cpu:
            raise Error(f"{operation}: torch.compile and torch.export cannot trace packed weights.")
        raise Error(
            f"{operation}: packmul computes on the CPU, but the weight is on {self.tiles.device}."
        )

    def values(self, operation: str, geometry: Geometry, dtype: torch.dtype) -> torch.Tensor:
        """Decodes a rectangle around the view, and returns the view of that."""
        rectangle, inner = geometry.crop(self.columns, block=1)
        values = _kernels.dequantize(self.readable(operation).slice(*rectangle), dtype)
        if values.shape == inner.shape and values.stride() == inner.strides:
            return values
        return values.as_strided(*inner).detach()

    def blocks(self, operation: str, geometry: Geometry) -> torch.Tensor | None:
        """The view's public bytes, a row for each row, or None unless its rows are whole blocks."""
        block, size = self.format.block_values, self.format.block_bytes
        weight, place = self.readable(operation), geometry.in_blocks(block)
        if place is None:
            return None
        # In blocks, where any rectangle holds whole ones.
        (row, rows, column, columns), inner = place.crop(self.columns // block, block=1)
        blocks = _kernels.to_blocks(weight.slice(row, rows, column * block, columns * block))
        strides = [stride * size for stride in inner.strides]
        view = blocks.as_strided((*inner.shape, size), (*strides, 1), inner.offset * size)
        return view.flatten(-2).contiguous()

    def run_of_blocks(self, operation: str, geometry: Geometry) -> torch.Tensor | None:
        """The view's public bytes, a row for each block, or None unless it is a run of them."""
        block = self.format.block_values
        count, rest = divmod(prod(geometry.shape), block)
        if rest or not geometry.is_run():
            return None
        return self.blocks(operation, Geometry((count, block), (block, 1), geometry.offset))

    def blocks_to_save(self, rectangle: Rectangle) -> torch.Tensor:
        """Tied weights get the same tensor while a save lasts, so that it is written once."""
        key = (self.readable("save"), rectangle)
        blocks = _being_saved.get(key)
        if blocks is None:
            blocks = _being_saved[key] = _kernels.to_blocks(key[0].slice(*rectangle))
        return blocks

    @staticmethod
    def of_saved_blocks(blocks: torch.Tensor, header: Header) -> "Storage":
        """Blocks that were written once become one set of tiles again."""
        if blocks.is_meta:
            return Storage.of_tiles(blocks, header)
        loaded: dict[Header, Storage] = _being_loaded.setdefault(blocks, {})
        if header not in loaded:
            weight = _kernels.from_blocks(blocks.cpu().numpy(), *header[:3])
            loaded[header] = Storage.of_weight(weight.scaled(header[3]))
        return loaded[header].to(blocks.device)


def checked_scale(operation: str, scale: Any) -> float:
    """The number, or a tensor's only one, as the float32 that the kernels use."""
    try:
        rounded = c_float(scale.item() if hasattr(scale, "item") else scale).value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        rounded = nan
    if not isfinite(rounded):
        raise Error(f"{operation}: a scale is one finite float32 number, not {scale!r}.")
    return rounded
