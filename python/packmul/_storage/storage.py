"""The packed matrix behind a tensor and its views."""

from collections.abc import Callable
from ctypes import c_float
from fractions import Fraction
from math import isfinite, nan, prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul._base.formats import dense_format, has_own_rows
from packmul._base.internals import DisableTorchDispatch
from packmul._base.tensors import gather_columns, has_values, inverse_permutation
from packmul._native import Error, Format, Weight
from packmul._storage import input_scales
from packmul._storage.additions import Additions, Terms
from packmul._storage.families import Blocks, family_of
from packmul._storage.geometry import Geometry, Rectangle, row_sets
from packmul._storage.tiling import stored_shape
from packmul.devices import cpu, is_torch_forced
from packmul.devices.kernels import Kernels, kernels_for
from packmul.devices.weight import DeviceWeight

_TILE_ALIGNMENT = 64
_COUNT_BYTES = 8
# Only a window that slides over a weight has so many.
_MOST_KEPT_VIEWS = 1024
_CPU = torch.device("cpu")

#: What tiles do not say about themselves: format, rows, columns and scale.
Header = tuple[Format, int, int, float]
#: n weights with their additions, of which the i-th equals `matrix[i::n]`; and whether that is so
#: only for the transposed matrix. There are none if no kernel takes the matrix.
Operands = tuple[list[Any], bool]


def shared_copy(part: Tensor) -> Tensor:
    """Not in place: kernels and other storages still use the old address. Behind tiles lies a count
    of the writes to them, since what each process has measured of them goes stale with a write."""
    if part.dtype != torch.uint8 or part.ndim != 1:
        shared: Tensor = torch.empty_like(part).share_memory_()
    else:
        shared = part.new_zeros(len(part) + _COUNT_BYTES).share_memory_()[: len(part)]
    return shared.copy_(part)


def _write_count(tiles: Tensor) -> NDArray[np.uint64] | None:
    if not tiles.is_shared() or tiles.untyped_storage().nbytes() != len(tiles) + _COUNT_BYTES:
        return None
    return tiles.as_strided((_COUNT_BYTES,), (1,), len(tiles)).numpy().view(np.uint64)


class Storage:
    """Tiles never change, so any number of storages may share them. To write to a tensor is to
    give its storage other tiles or additions, which all of the tensor's views then see.

    Tiles in shared memory are the exception: they have one storage in each process.
    """

    __slots__ = (
        "_additions",
        "_operands",
        "columns",
        "device",
        "format",
        "is_lookup",
        "kernels",
        "rows",
        "scale",
        "tiles",
        "was_computed_with",
        "weight",
    )

    def __init__(
        self,
        tiles: Tensor,
        header: Header,
        weight: Weight | DeviceWeight | None,
        additions: Additions | None = None,
    ) -> None:
        self.tiles = tiles
        self.device = tiles.device
        self.format, self.rows, self.columns, self.scale = header
        self.weight = weight  # None if the tiles have no values: on meta, or in a trace
        self.kernels: Kernels = cpu
        if type(weight) is DeviceWeight:
            self.kernels = kernels_for(self.device, self.format)
        self.additions = additions
        #: Whether dense arithmetic has read these values since they were last written.
        self.was_computed_with = False
        #: Whether these are rows gathered from a table, which it is no fallback to decode.
        self.is_lookup = False

    @staticmethod
    def of_weight(
        weight: Weight, additions: Additions | None = None, device: torch.device = _CPU
    ) -> "Storage":
        """The additions are on that device already."""
        with DisableTorchDispatch():
            tiles = torch.from_numpy(weight.tiles()).to(device)
        header = weight.format, weight.rows, weight.columns, weight.scale
        if is_torch_forced() or not tiles.is_cpu:
            return Storage.of_tiles(tiles, header, additions)
        return Storage(tiles, header, weight, additions)

    @staticmethod
    def of_tiles(tiles: Tensor, header: Header, additions: Additions | None = None) -> "Storage":
        weight: Weight | DeviceWeight | None = None
        if has_values(tiles):
            with DisableTorchDispatch():
                if not are_aligned(tiles):
                    tiles = tiles.clone(memory_format=torch.contiguous_format)
                if tiles.is_cpu:
                    weight = Weight.from_tiles(tiles.numpy(), *header[:3]).scaled(header[3])
                    if (count := _write_count(tiles)) is not None:
                        weight.watch_writes(count)
            if is_torch_forced() or weight is None:
                weight = DeviceWeight.whole(tiles, *header)
        return Storage(tiles, header, weight, additions)

    @staticmethod
    def of_blocks(
        blocks: Tensor,
        format: Format,
        shape: tuple[int, ...],
        scale: float,
        device: torch.device = _CPU,
    ) -> "Storage":
        """From what `blocks` gives."""
        return Storage.of_rows(blocks, (format, *stored_shape(shape, format), scale), device)

    @staticmethod
    def of_rows(blocks: Tensor, header: Header, device: torch.device = _CPU) -> "Storage":
        format, rows, columns, scale = header
        flat = blocks.cpu().contiguous().view(-1).numpy()
        weight = cpu.from_blocks(flat, dense_format(format), rows, columns)
        return Storage.of_weight(cpu.converted(weight, format).scaled(scale), None, device)

    @staticmethod
    def of_zeros(
        header: Header, device: torch.device, additions: Additions | None = None
    ) -> "Storage":
        format, rows, columns, _ = header
        size = rows, format.row_bytes(columns)
        if device.type == "meta":
            tiles = torch.empty(prod(size), dtype=torch.uint8, device=device)
            return Storage.of_tiles(tiles, header, additions)
        zeros = torch.zeros(size, dtype=torch.uint8, device="cpu")
        storage = Storage.of_rows(zeros, header, device)
        storage.additions = additions
        return storage

    @property
    def additions(self) -> Additions | None:
        return self._additions

    @additions.setter
    def additions(self, additions: Additions | None) -> None:
        """Whatever changes the tiles sets these last, which forgets the operands."""
        self._additions = additions
        self._operands: dict[Geometry, Operands] = {}

    @property
    def header(self) -> Header:
        return self.format, self.rows, self.columns, self.scale

    @property
    def family(self) -> Blocks:
        return family_of(self.format)

    @property
    def terms(self) -> Terms:
        return () if self.additions is None else self.additions.terms

    @property
    def input_scale(self) -> Tensor | None:
        return None if self.additions is None else self.additions.input_scale

    @property
    def input_order(self) -> Tensor | None:
        return None if self.additions is None else self.additions.input_order

    def parts(self) -> dict[str, Tensor]:
        """Every tensor that it holds, the tiles first."""
        return {"tiles": self.tiles, **({} if self.additions is None else self.additions.parts())}

    def bytes_per_value(self) -> Fraction:
        format, values = self.format, self.rows * self.columns
        size = Fraction(format.block_bytes, format.block_values)
        if has_own_rows(format) and values > 0:
            dense = self.rows * format.row_bytes(self.columns)
            size = Fraction(self.tiles.numel() if format.is_sparse else dense, values)
        if self.additions is None:
            return size
        added = sum(part.nbytes for part in self.additions.parts().values())
        return size + Fraction(added, max(1, values))

    def is_readable(self) -> bool:
        return self.weight is not None

    def check_is_private(self, operation: str) -> None:
        if self.is_shared():
            raise Error(
                f"{operation}: other processes would not see this change to a packed tensor in "
                "shared memory. Change its clone()."
            )

    def is_shared(self) -> bool:
        return self.weight is not None and self.tiles.is_cpu and self.tiles.is_shared()

    def snapshot(self) -> "Storage":
        """The present values, for a reader such as a backward pass."""
        copy = Storage(self.tiles, self.header, self.weight, self.additions)
        copy.is_lookup, copy._operands = self.is_lookup, self._operands
        return copy

    def duplicate(self) -> "Storage":
        """The same values, which later writes to either storage do not carry to the other."""
        return self.mapped(Tensor.clone) if self.is_shared() else self.snapshot()

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Storage":
        additions = self.additions and self.additions.mapped(change)
        return Storage.of_tiles(change(self.tiles), self.header, additions)

    def zeros(self, device: torch.device) -> "Storage":
        """Of the same format and size."""
        return Storage.of_zeros((self.format, self.rows, self.columns, 1.0), device)

    def scaled(self, factor: float) -> "Storage":
        header = self.format, self.rows, self.columns, checked_scale("scaled", self.scale * factor)
        additions = self.additions and self.additions.scaled(factor)
        return Storage.of_tiles(self.duplicate().tiles, header, additions)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Storage":
        if device == self.device:
            return self.duplicate()
        if self.device.type == "meta":
            raise Error(f"to: a packed tensor on meta has no data to move to {device}.")
        # Sparse tiles are checked as soon as they reach the CPU.
        non_blocking &= not (self.format.is_sparse and device.type == "cpu")
        return self.mapped(lambda part: part.to(device, non_blocking=non_blocking))

    def take_values_of(self, other: "Storage") -> None:
        self.tiles, self.weight, self.kernels = other.tiles, other.weight, other.kernels
        self.format, self.rows, self.columns, self.scale = other.header
        self.additions, self.was_computed_with = other.additions, False

    def write(self, operation: str, other: "Storage") -> None:
        is_alike = self.header == other.header and not (self.additions or other.additions)
        # Another process could follow half-written sparse indices out of bounds.
        if is_alike and self.is_shared() and not self.format.is_sparse:
            # Through NumPy, which minds neither version counters nor inference mode.
            self.tiles.numpy()[:] = other.tiles.numpy()
            if (count := _write_count(self.tiles)) is not None:
                count += 1
            return
        self.check_is_private(operation)
        self.take_values_of(other)

    def receive(self, view: Geometry, source: Tensor) -> bool:
        """Whether it has done `copy_` in a way of its own, as shards do."""
        return False

    def is_filled_by(self, geometry: Geometry) -> bool:
        """Whether the view is all of the values, in their order."""
        return prod(geometry.shape) == self.rows * self.columns and geometry.is_run()

    def operand(self, operation: str) -> Weight | DeviceWeight:
        """What `kernels` take for all of the tiles, without the additions."""
        if self.weight is not None:
            return self.weight
        if self.device.type == "meta":
            raise Error(f"{operation}: the weight is on meta and has no values.")
        raise Error(f"{operation}: torch.compile and torch.export cannot trace this call.")

    def operands(self, operation: str, matrix: Geometry) -> Operands:
        """What `kernels` take for a view. Deriving that costs more than a small product."""
        known = self._operands  # another thread's write must not inherit what is found here
        if (found := known.get(matrix)) is None:
            parts = self._row_sets(operation, matrix)
            found = parts or self._row_sets(operation, matrix.transposed()), not parts
            if len(known) >= _MOST_KEPT_VIEWS:
                known.clear()
            known[matrix] = found
        return found

    def _row_sets(self, operation: str, matrix: Geometry) -> list[Any]:
        weight, added = self.operand(operation), None
        if self.additions is not None and 0 not in matrix.shape:
            if (found := self.additions.of_matrix(matrix)) is None:
                return []
            matrix, added = found
        parts = [weight.slice(*rectangle) for rectangle in row_sets(matrix, self.columns)]
        if added is None:
            return parts
        count, attach = len(parts), self.kernels.with_additions
        return [
            attach(part, added if count == 1 else added.of_rows(slice(first, None, count)))
            for first, part in enumerate(parts)
        ]

    def readable(self, operation: str) -> Weight:
        """For repacking, which only the CPU does. From a device, each call copies the tiles."""
        if isinstance(weight := self.operand(operation), Weight):
            return weight
        with DisableTorchDispatch():
            tiles = weight.tiles.cpu().numpy()
        return Weight.from_tiles(tiles, self.format, self.rows, self.columns).scaled(self.scale)

    def on_host(self, operation: str) -> "Storage":
        """Without the additions, for reading blocks more than once."""
        return Storage.of_weight(self.readable(operation))

    def crop(self, geometry: Geometry) -> tuple[Rectangle, Geometry, Additions | None]:
        """Whole blocks around the view, where in them it lies, and their additions."""
        additions, whole = self.additions, Rectangle(0, self.rows, 0, self.columns)
        block = self.family.crop_unit(self.columns) if self.input_order is None else self.columns
        rectangle, inner = geometry.crop(self.columns, block)
        if additions is None or rectangle == whole:
            return rectangle, inner, additions
        if not additions.has_rows_of(self.columns) or 0 in geometry.shape:
            return whole, geometry, additions
        return rectangle, inner, additions.cropped(rectangle, self.columns)

    def values(self, operation: str, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if self.additions is None:
            return self.base_values(operation, geometry, dtype)
        base = self.base_values(operation, geometry, torch.float32)
        return self.additions.add_to(base, geometry).to(dtype)

    def base_values(self, operation: str, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        """Without the delta and adapters."""
        if (scale := self.input_scale) is None:
            return self._stored_values(operation, geometry, dtype)
        stored = self._stored_values(operation, geometry, torch.float32)
        return (stored / input_scales.of_values(scale, geometry)).to(dtype)

    def _stored_values(self, operation: str, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        """Without the input scale too."""
        if (order := self.input_order) is None:
            return self._tile_values(operation, geometry, dtype)
        length = len(order)
        (row, rows, column, columns), inner = geometry.crop(length, block=1)
        whole = Geometry((rows, length), (length, 1), row * length)
        places = inverse_permutation(order)[column : column + columns]
        values = gather_columns(self._tile_values(operation, whole, dtype), places)
        return values.as_strided(*inner).detach()

    def _tile_values(self, operation: str, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        """Decodes a rectangle around the view, and returns the view of that."""
        rectangle, inner = geometry.crop(self.columns, block=1)
        values = self.kernels.dequantize(self.operand(operation).slice(*rectangle), dtype)
        if values.shape == inner.shape and values.stride() == inner.strides:
            return values
        return values.as_strided(*inner).detach()

    def has_rows_of_blocks(self, geometry: Geometry) -> bool:
        if self.family.has_own_rows(geometry, self.columns):
            return True
        even = self.family.even_block(self.columns)
        return even is not None and geometry.in_blocks(even[0]) is not None

    def blocks(self, operation: str, geometry: Geometry) -> Tensor | None:
        """The view's public bytes, a row for each row, or None unless its rows are whole blocks.

        They are on the CPU. Sparse rows come as those of int8, so that they can be rearranged.
        """
        if self.family.has_own_rows(geometry, self.columns):
            return self._own_rows(self.readable(operation), geometry)
        even = self.family.even_block(self.columns)
        if even is None or (place := geometry.in_blocks(even[0])) is None:
            return None
        (block, size), weight = even, self.readable(operation)
        # In blocks, where any rectangle holds whole ones.
        (row, rows, column, columns), inner = place.crop(self.columns // block, block=1)
        blocks = cpu.to_blocks(weight.slice(row, rows, column * block, columns * block))
        return blocks.as_strided(*inner.in_bytes(size)).flatten(-2).contiguous()

    def _own_rows(self, weight: Weight, geometry: Geometry) -> Tensor:
        format = dense_format(self.format)
        place = geometry.in_rows(self.columns)
        assert place is not None
        column, columns = geometry.offset % max(1, self.columns), geometry.columns
        first, count = (place.offset, place.end() - place.offset) if place.end() else (0, 0)
        if first + count > self.rows:  # rows without values may lie anywhere
            return self.tiles.new_zeros(*place.shape, format.row_bytes(0), device="cpu")
        rows = cpu.converted(weight.slice(first, count, column, columns), format)
        inner = place._replace(offset=0).in_bytes(format.row_bytes(columns))
        return cpu.to_blocks(rows).as_strided(*inner).contiguous()

    def run_of_blocks(self, operation: str, geometry: Geometry) -> Tensor | None:
        """The view's public bytes, a row for each block, or None unless it is a run of them."""
        block = self.format.block_values
        count, rest = divmod(prod(geometry.shape), block)
        if rest or not geometry.is_run() or has_own_rows(self.format):
            return None
        return self.blocks(operation, Geometry((count, block), (block, 1), geometry.offset))

    def any_blocks(self, operation: str, geometry: Geometry) -> Tensor | None:
        blocks = self.blocks(operation, geometry)
        return self.run_of_blocks(operation, geometry) if blocks is None else blocks

    def public_bytes(self, operation: str, geometry: Geometry) -> Tensor | None:
        """What `from_blocks` takes for a tensor of this shape."""
        if has_own_rows(self.format):
            geometry = geometry.without_window()
        if self.format.is_sparse and (rectangle := geometry.rectangle(self.columns)) is not None:
            return cpu.to_blocks(self.readable(operation).slice(*rectangle))
        blocks = self.any_blocks(operation, geometry)
        if blocks is None or not self.format.is_sparse:
            return blocks
        gathered = Storage.of_blocks(blocks, self.format, geometry.shape or (1,), 1.0)
        return cpu.to_blocks(gathered.readable(operation))


def are_aligned(tiles: Tensor) -> bool:
    if not (tiles.is_cpu or tiles.is_cuda):  # other devices have no addresses to speak of
        return tiles.is_contiguous() and int(tiles.storage_offset()) % _TILE_ALIGNMENT == 0
    return tiles.is_contiguous() and is_aligned(tiles.data_ptr())


def is_aligned(address: int) -> bool:
    return address != 0 and address % _TILE_ALIGNMENT == 0


def checked_scale(operation: str, scale: Any) -> float:
    """The number, or a tensor's only one, as the float32 that the kernels use."""
    try:
        rounded = c_float(scale.item() if hasattr(scale, "item") else scale).value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        rounded = nan
    if not isfinite(rounded):
        raise Error(f"{operation}: a scale is one finite float32 number, not {scale!r}.")
    return rounded
