"""The packed matrix behind a tensor and its views."""

from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from packmul import _kernels
from packmul._geometry import Rectangle
from packmul._native import Error, Format, Weight

_TILE_ALIGNMENT = 64

# A pickler or unpickler keeps each tensor of blocks alive until it has finished.
_being_saved: WeakValueDictionary[tuple[Weight, Rectangle], torch.Tensor] = WeakValueDictionary()
_being_loaded = WeakTensorKeyDictionary()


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
        if self.tiles.is_cpu:
            raise Error(f"{operation}: torch.compile and torch.export cannot trace packed weights.")
        raise Error(
            f"{operation}: packmul computes on the CPU, but the weight is on {self.tiles.device}."
        )

    def blocks_to_save(self, rectangle: Rectangle) -> torch.Tensor:
        """Tied weights get the same tensor while a save lasts, so that it is written once."""
        key = (self.readable("save"), rectangle)
        blocks = _being_saved.get(key)
        if blocks is None:
            blocks = _being_saved[key] = _kernels.to_blocks(key[0].slice(*rectangle))
        return blocks

    @staticmethod
    def of_saved_blocks(blocks: torch.Tensor, format: Format, rows: int, columns: int) -> "Storage":
        """Blocks that were written once become one set of tiles again."""
        if blocks.is_meta:
            return Storage.of_tiles(blocks, format, rows, columns)
        loaded: dict[tuple[Format, int, int], Storage] = _being_loaded.setdefault(blocks, {})
        stored = format, rows, columns
        if stored not in loaded:
            loaded[stored] = Storage.of_weight(_kernels.from_blocks(blocks.cpu().numpy(), *stored))
        return loaded[stored].to(blocks.device)
