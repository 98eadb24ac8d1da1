"""What a weight carries beside its tiles: an input scale and order, a dense delta and adapters.

All count the tensor's values in row order, as a geometry does. Like tiles, they never change.
"""

from collections.abc import Callable, Mapping, Sequence
from math import nan
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._base.internals import DisableAutocast
from packmul._native import Error
from packmul._storage import input_orders, input_scales
from packmul._storage.geometry import Geometry, Rectangle
from packmul.devices.weight import MatrixAdditions

#: Each adapter's name and rank, in the order of their factors.
Terms = tuple[tuple[str, int], ...]


class Adapters(NamedTuple):
    """The matrix `(up * gains) @ down`, in float32. Its rows need not be the stored rows."""

    down: Tensor
    up: Tensor
    gains: Tensor
    terms: Terms

    @staticmethod
    def checked(
        matrix: Geometry, name: str, down: Tensor, up: Tensor, scale: float, device: torch.device
    ) -> "Adapters":
        if not all(
            isinstance(f, Tensor) and f.is_floating_point() and f.ndim > 1 for f in (down, up)
        ):
            raise Error("add_adapter: down and up must be matrices of floats.")
        (rows, columns), rank = matrix.shape, len(down)
        down, up = down.detach().flatten(1), up.detach().flatten(1)
        if 0 in (rank, rows, columns) or down.shape != (rank, columns) or up.shape != (rows, rank):
            raise Error(
                f"add_adapter: a {rows} x {columns} weight takes a down of [rank, {columns}] "
                f"and an up of [{rows}, rank], not {list(down.shape)} and {list(up.shape)}."
            )
        down, up = (
            torch.empty(f.shape, device=device, dtype=torch.float32).copy_(f) for f in (down, up)
        )
        if not down.is_meta and not (down.isfinite().all() and up.isfinite().all()):
            raise Error(f"add_adapter: the factors of {name!r} hold NaN or Inf.")
        return Adapters(down, up, down.new_full((rank,), scale), ((name, rank),))

    @property
    def row_length(self) -> int:
        return self.down.shape[1]

    def scales(self) -> dict[str, float]:
        ranks = {name: rank for rank, name in enumerate(self._owners())}
        return {
            name: nan if self.gains.is_meta else float(f"{self.gains[rank].item():.7g}")
            for name, rank in ranks.items()
        }

    def joined(self, other: "Adapters") -> "Adapters":
        """The sum of both."""
        return Adapters(
            torch.cat([self.down, other.down]),
            torch.cat([self.up, other.up], 1),
            torch.cat([self.gains, other.gains]),
            self.terms + other.terms,
        )

    def rescaled(self, name: str, scale: float) -> "Adapters":
        is_own = torch.tensor([owner == name for owner in self._owners()], device=self.gains.device)
        return self._replace(gains=self.gains.masked_fill(is_own, scale))

    def without(self, name: str) -> "Adapters | None":
        if not (terms := tuple(term for term in self.terms if term[0] != name)):
            return None
        kept = [rank for rank, owner in enumerate(self._owners()) if owner != name]
        return Adapters(self.down[kept], self.up[:, kept].contiguous(), self.gains[kept], terms)

    def transposed(self) -> "Adapters":
        return self._replace(down=self.up.t(), up=self.down.t())

    def within(self, rectangle: Rectangle) -> "Adapters":
        row, rows, column, columns = rectangle
        if rows == len(self.up) and columns == self.row_length:
            return self
        down, up = self.down[:, column : column + columns], self.up[row : row + rows]
        return self._replace(down=down, up=up)

    def placed(self, rectangle: Rectangle, rows: int, columns: int) -> "Adapters":
        """These values at that place in a matrix of zeros."""
        below = rows - rectangle.first_row - rectangle.rows
        after = columns - rectangle.first_column - rectangle.columns
        return self._replace(
            down=torch.constant_pad_nd(self.down, (rectangle.first_column, after)).contiguous(),
            up=torch.constant_pad_nd(self.up, (0, 0, rectangle.first_row, below)).contiguous(),
        )

    def values(self, geometry: Geometry) -> Tensor:
        rectangle, inner = geometry.crop(self.row_length, block=1)
        down, up, gains, _ = self.within(rectangle)
        with DisableAutocast():
            return ((up * gains) @ down).as_strided(*inner)

    def _owners(self) -> list[str]:
        """The name of each rank's adapter."""
        return [name for name, rank in self.terms for _ in range(rank)]


class Additions(NamedTuple):
    delta: Tensor | None = None  # flat
    adapters: Adapters | None = None
    #: How far rounding may have moved any value of the delta.
    noise: float = 0.0
    #: It divides the tiles' values, and not the delta's or the adapters'.
    input_scale: Tensor | None = None
    #: It moves the tiles' columns, and nothing else's.
    input_order: Tensor | None = None

    @staticmethod
    def of_parts(
        parts: Mapping[str, Tensor], terms: Terms, noise: float = 0.0
    ) -> "Additions | None":
        adapters = Adapters(parts["down"], parts["up"], parts["gains"], terms) if terms else None
        scale, order = parts.get("input_scale"), parts.get("input_order")
        return Additions(parts.get("delta"), adapters, noise, scale, order).or_none()

    def or_none(self) -> "Additions | None":
        return self if self.has_changes or self.input_channels is not None else None

    @property
    def input_channels(self) -> int | None:
        """The length of the input scale and order, if there is either."""
        either = self.input_order if self.input_scale is None else self.input_scale
        return None if either is None else len(either)

    @property
    def has_changes(self) -> bool:
        return self.delta is not None or self.adapters is not None

    def without_changes(self) -> "Additions | None":
        return self.without_delta()._replace(adapters=None).or_none()

    def without_delta(self) -> "Additions":
        return self._replace(delta=None, noise=0.0)

    @property
    def terms(self) -> Terms:
        return () if self.adapters is None else self.adapters.terms

    def parts(self) -> dict[str, Tensor]:
        parts = {} if self.delta is None else {"delta": self.delta}
        if self.input_scale is not None:
            parts["input_scale"] = self.input_scale
        if self.input_order is not None:
            parts["input_order"] = self.input_order
        if self.adapters is not None:
            parts |= zip(Adapters._fields[:3], self.adapters[:3], strict=True)
        return parts

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Additions | None":
        parts = {name: change(part) for name, part in self.parts().items()}
        return Additions.of_parts(parts, self.terms, self.noise)

    def scaled(self, factor: float) -> "Additions":
        if factor == 1:
            return self
        delta = None if self.delta is None else self.delta.float() * factor
        adapters = self.adapters and self.adapters._replace(up=self.adapters.up * factor)
        return self._replace(delta=delta, adapters=adapters, noise=self.noise * abs(factor))

    def delta_at(self, geometry: Geometry) -> Tensor | None:
        if self.delta is None:
            return None
        start = int(self.delta.storage_offset())
        return self.delta.as_strided(geometry.shape, geometry.strides, start + geometry.offset)

    def of_matrix(self, view: Geometry) -> tuple[Geometry, MatrixAdditions] | None:
        """The matrix that kernels take for a view, and its additions, if all run along its rows.

        It is wider under an input order, where a range of columns may lie anywhere in the tiles.
        """
        order, scale, factors = self.input_order, self.input_scale, None
        channels = slice(0, view.shape[1])
        if order is not None:
            if (found := input_orders.whole_rows(order, view)) is None:
                return None
            view, channels = found
        if scale is not None and (scale := input_scales.of_columns(scale, view)) is None:
            return None
        if self.adapters is not None:
            if (rectangle := view.rectangle(self.adapters.row_length)) is None:
                return None
            factors = self.adapters.within(rectangle)[:3]
        return view, MatrixAdditions(channels, scale, order, factors, self.delta_at(view))

    def add_to(self, values: Tensor, geometry: Geometry) -> Tensor:
        """Float32 values of this view, plus all that is added there."""
        if (delta := self.delta_at(geometry)) is not None:
            values = values + delta
        return values if self.adapters is None else values + self.adapters.values(geometry)

    def cropped(self, rectangle: Rectangle, row_length: int) -> "Additions":
        """For a rectangle of the stored matrix, whose rows these have too.

        Under an input order it has all columns.
        """
        row, rows, column, columns = rectangle
        delta = self.delta_at(Geometry((rows, columns), (row_length, 1), row * row_length + column))
        adapters = self.adapters and self.adapters.within(rectangle)
        scale = None if self.input_scale is None else self.input_scale[column : column + columns]
        delta = None if delta is None else delta.flatten()
        return self._replace(delta=delta, adapters=adapters, input_scale=scale)

    def has_rows_of(self, row_length: int) -> bool:
        return self.input_channels in (None, row_length) and (
            self.adapters is None or self.adapters.row_length == row_length
        )

    def check(self, operation: str, values: int) -> None:
        """For parts from a file. Kernels trust their shapes."""
        delta, adapters = self.delta, self.adapters
        if delta is not None and (delta.shape != (values,) or not delta.is_floating_point()):
            raise Error(
                f"{operation}: the delta must be {values} floats, not {_describe([delta])}."
            )
        for what, part, dtype, check_values in (
            ("input scale", self.input_scale, torch.float32, input_scales.checked),
            ("input order", self.input_order, torch.int64, input_orders.checked),
        ):
            if part is None:
                continue
            is_list = part.dtype == dtype and part.ndim == 1 and len(part) > 0
            if not is_list or values % len(part) or len(part) != self.input_channels:
                raise Error(f"{operation}: {_describe([part])} is no {what} for {values} values.")
            if not part.is_meta:
                check_values(operation, part, len(part))
        if adapters is None:
            return
        down, up, gains, terms = adapters
        rank = sum(rank for _, rank in terms)
        if not (
            all(factor.dtype == torch.float32 for factor in (down, up, gains))
            and all(rank > 0 for _, rank in terms)
            and down.ndim == up.ndim == 2
            and (down.shape[0], up.shape[1], *gains.shape) == (rank, rank, rank)
            and up.shape[0] * down.shape[1] == values
        ):
            raise Error(
                f"{operation}: adapters of rank {rank} on {values} values cannot have the factors "
                f"{_describe([down, up, gains])}."
            )


def _describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors)
