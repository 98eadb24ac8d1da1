"""What each family of formats does differently: where it may be cut, and what its scales allow."""

from functools import cache
from math import prod

import torch
from torch import Tensor

from packmul._base.counting import divided_up
from packmul._base.formats import dense_format
from packmul._base.tensors import allocate, native_matrix
from packmul._native import Format, Weight
from packmul._storage.geometry import Geometry
from packmul.devices import cpu

#: Matrices of codes, of scales, and of zero points if there are any.
Planes = tuple[Tensor, Tensor, Tensor | None]
_ROW_SCALE_BYTES = 4


class Blocks:
    """ggml's formats, whose blocks all have one size and may span rows."""

    def __init__(self, format: Format) -> None:
        self.format = format
        #: How many neighbours share a scale: all of any row, if the format names no number.
        self.group = format.group_values or 2**62

    def crop_unit(self, columns: int) -> int:
        """A copy of part of such rows starts and ends at multiples of this."""
        return self.format.block_values

    def even_block(self, columns: int) -> tuple[int, int] | None:
        """The values and bytes of a block, if such rows are nothing but blocks of one size."""
        return self.format.block_values, self.format.block_bytes

    def has_own_rows(self, view: Geometry, columns: int) -> bool:
        """Whether the view's rows are parts of stored rows that can stand on their own."""
        return False

    def copy(self, weight: Weight) -> Weight:
        """A view of whole blocks, in tiles of its own."""
        blocks = cpu.to_blocks(weight).numpy()
        copy = cpu.from_blocks(blocks, self.format, weight.rows, weight.columns)
        return copy.scaled(weight.scale)

    def grids(self, weight: Weight) -> tuple[Tensor, Tensor]:
        """Each group's step and origin. Its values are `level * step + origin`."""
        shape = 2, weight.rows, divided_up(weight.columns, self.group)
        steps, origins = allocate(shape, torch.float32)
        weight.grids(native_matrix(steps), native_matrix(origins), torch.get_num_threads())
        return steps, origins

    def with_values(self, weight: Weight, values: Tensor) -> Weight:
        """The same scales, with the codes that are nearest to these values."""
        return weight.rounded_from(native_matrix(values), torch.get_num_threads())

    def placed(
        self, weight: Weight, view: Geometry, source: Weight, origin: Geometry
    ) -> Tensor | None:
        """The weight's public bytes with the source's at the view, or None unless they line up."""
        block, size = self.format.block_values, self.format.block_bytes
        if view.offset % block != origin.offset % block:
            return None
        target, given = _blocks_around(view, block), _blocks_around(origin, block)
        if (target is None or given is None) and view.is_run() and origin.is_run():
            runs = (Geometry((prod(view.shape),), (1,), one.offset) for one in (view, origin))
            target, given = (_blocks_around(run, block) for run in runs)
        if target is None or given is None:
            return None
        blocks, new = cpu.to_blocks(weight), cpu.to_blocks(source).as_strided(*given.in_bytes(size))
        blocks.as_strided(*target.in_bytes(size)).copy_(new)
        return blocks


class Groups(Blocks):
    """Scales start anew in each row, and a row's last group may be short."""

    def crop_unit(self, columns: int) -> int:
        return self.group if self.group < columns else 1

    def even_block(self, columns: int) -> tuple[int, int] | None:
        if columns == 0 or columns % self.group:
            return None
        return self.group, self.format.row_bytes(self.group)

    def has_own_rows(self, view: Geometry, columns: int) -> bool:
        if view.in_rows(columns) is None:
            return False
        margin = view.offset % max(1, columns) % self.group
        return margin == 0 or margin + view.columns <= self.group

    def placed(
        self, weight: Weight, view: Geometry, source: Weight, origin: Geometry
    ) -> Tensor | None:
        rows, given_rows = view.in_rows(weight.columns), origin.in_rows(source.columns)
        if rows is None or given_rows is None:
            return None
        firsts = view.offset % weight.columns, origin.offset % source.columns
        planes, spans = self._planes(weight), (1, self.group, self.group)
        for plane, given, span in zip(planes, self._planes(source), spans, strict=True):
            if plane is None or given is None:
                continue
            here, there = (slice(it // span, divided_up(it + view.columns, span)) for it in firsts)
            target = plane.as_strided(*rows.in_bytes(plane.shape[1]))[..., here]
            new = given.as_strided(*given_rows.in_bytes(given.shape[1]))[..., there]
            if target.shape != new.shape:
                return None
            target.copy_(new)
        return self._bytes_of(planes)

    def _planes(self, weight: Weight) -> Planes:
        return cpu.to_codes(weight)

    def _bytes_of(self, planes: Planes) -> Tensor:
        return cpu.to_blocks(cpu.from_codes(*planes, self.format))


class RowScales(Groups):
    """int8, dense or sparse. A row is one group: a float32 scale, and then a byte for each code."""

    @staticmethod
    def split(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the codes and the scales in dense rows of public bytes."""
        scales, codes = (
            part.clone(memory_format=torch.contiguous_format)
            for part in rows.tensor_split([_ROW_SCALE_BYTES], -1)
        )
        return codes, scales.view(torch.float32)

    def copy(self, weight: Weight) -> Weight:
        return weight.converted(self.format, torch.get_num_threads())

    def grids(self, weight: Weight) -> tuple[Tensor, Tensor]:
        scales = cpu.to_blocks(weight.slice(0, weight.rows, 0, 0)).view(torch.float32)[:, None]
        return scales, torch.zeros_like(scales)

    def with_values(self, weight: Weight, values: Tensor) -> Weight:
        return cpu.converted(cpu.sparsify(values, scales=self.grids(weight)[0][:, 0]), self.format)

    def _planes(self, weight: Weight) -> Planes:
        rows = cpu.to_blocks(cpu.converted(weight, dense_format(self.format)))
        return *self.split(rows.view(weight.rows, -1)), None

    def _bytes_of(self, planes: Planes) -> Tensor:
        codes, scales, _ = planes
        return torch.cat([scales.view(torch.uint8), codes], 1)


@cache
def family_of(format: Format) -> Blocks:
    return (RowScales if format.has_row_scales else Groups if format.is_grouped else Blocks)(format)


def _blocks_around(view: Geometry, block: int) -> Geometry | None:
    margin = view.offset % block
    width = divided_up(margin + view.shape[-1], block) * block
    return Geometry((*view.shape[:-1], width), view.strides, view.offset - margin).in_blocks(block)
