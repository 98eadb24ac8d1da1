"""The packed matrix behind a tensor and its views."""

import torch

from packmul import _kernels
from packmul._native import Error, Format, Weight

_TILE_ALIGNMENT = 64


class Storage:
    """Tiles never change, so any number of storages may share them. To write to a tensor is to
    give its storage other tiles, which all of the tensor's views then see."""

    __slots__ = ("columns", "format", "rows", "tiles", "weight")

    def __init__(
        self, tiles: torch.Tensor, format: Format, rows: int, columns: int, weight: Weight | None
    ) -> None:
        self.tiles = tiles
        self.format = format
        self.rows = rows
        self.columns = columns
        self.weight = weight  # None unless the tiles are in this process's memory

    @staticmethod
    def of_weight(weight: Weight) -> "Storage":
        with torch._C._DisableTorchDispatch():
            tiles = torch.from_numpy(weight.tiles())
        return Storage(tiles, weight.format, weight.rows, weight.columns, weight)

    @staticmethod
    def of_tiles(tiles: torch.Tensor, format: Format, rows: int, columns: int) -> "Storage":
        weight = None
        if _kernels.is_plain(tiles):
            if not tiles.is_contiguous() or tiles.data_ptr() % _TILE_ALIGNMENT != 0:
                tiles = tiles.clone(memory_format=torch.contiguous_format)
            weight = Weight.from_tiles(tiles.numpy(), format, rows, columns)
        return Storage(tiles, format, rows, columns, weight)

    def snapshot(self) -> "Storage":
        """The same values, which later writes to either storage do not carry to the other."""
        return Storage(self.tiles, self.format, self.rows, self.columns, self.weight)

    def with_tiles(self, tiles: torch.Tensor) -> "Storage":
        return Storage.of_tiles(tiles, self.format, self.rows, self.columns)

    def to(self, device: torch.device) -> "Storage":
        if device == self.tiles.device:
            return self.snapshot()
        if self.tiles.is_meta:
            raise Error(f"to: a packed tensor on meta has no data to move to {device}.")
        return self.with_tiles(self.tiles.to(device))

    def take_values_of(self, other: "Storage") -> None:
        self.tiles, self.format, self.weight = other.tiles, other.format, other.weight

    def readable(self, operation: str) -> Weight:
        if self.weight is not None:
            return self.weight
        place = "being traced" if self.tiles.is_cpu else f"on {self.tiles.device}"
        raise Error(f"{operation}: packmul computes on the CPU, but the weight is {place}.")
