"""What every kind of input becomes: tensors that are read in rows, and metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from math import prod
from typing import Any

from torch import Tensor

from packmul import Error, format_info
from packmul._storage.near_grid import SAMPLE_ROWS
from packmul.checkpoints.source import PathLike
from packmul.models.plan import Candidate, is_quantized
from packmul.quantizers.fine_tunes import FineTune, float32

INTEGER_FORMATS = ("i8", "i16", "i32", "i64")
SLAB_VALUES = 1 << 21

_FLAT_ROW = 256


class TensorError(Error):
    """Names a tensor, and not yet its file."""


@dataclass(frozen=True, eq=False)
class SourceTensor(Candidate):
    """A tensor that is still on disk. Its `format` is the ggml type of what `read` returns."""

    read: Callable[[int, int], Tensor]
    """Gives the rows from one index up to another, as a matrix."""
    _: KW_ONLY
    row_group: int = 1
    """Both indices must be multiples of this."""
    decoded_from: str | None = None
    """The format in the file, where `read` has to return float values."""
    origin: str | None = None
    """Its name in the transformers model, if it has been given another."""
    fine_tune: Callable[[int], FineTune | None] | None = None
    """For a weight with a delta or adapters: samples it, in rows of this length if it has such."""
    is_transposed: bool = False
    """Whether it is the transpose of the tensor of this name, whose inputs run down its columns."""
    read_transposed: Callable[[int, int], Tensor] | None = None
    """For a weight whose blocks run down its columns: gives those, as the rows of its transpose."""
    has_filters: bool = False
    """Whether it is a convolution's whose blocks run along all that one output multiplies."""
    may_be_flat: bool = False
    """Whether it may be stored in rows of 256, if its own do not fit the format."""
    kept_format: str | None = None
    """Its format if it is not quantized, where the file's reader needs another than it has."""

    @property
    def stored_format(self) -> str:
        return self.decoded_from or self.format

    def row_length_for(self, format: str) -> int:
        length = prod(self.shape[1:]) if self.has_filters else self.shape[-1]
        is_misfit = length % format_info(format).block_values != 0
        is_flat = is_misfit and self.may_be_flat and self.size % _FLAT_ROW == 0
        return _FLAT_ROW if is_flat else length

    def carried_fine_tune(self, row_length: int) -> FineTune | None:
        tune = self.fine_tune(self.shape[-1]) if self.fine_tune else None
        return tune.mapped(lambda rows: _recut(rows, row_length)) if tune else None

    def sample(self, row_length: int) -> Tensor:
        rows, group = prod(self.shape[:-1]), self.row_group
        wanted = SAMPLE_ROWS * max(1, row_length // self.shape[-1] if self.has_filters else 1)
        count = min(rows, -(-wanted // group) * group)
        start = (rows - count) // 2 // group * group
        return _recut(float32(self.read(start, start + count)[:wanted]), row_length)

    def whole(self) -> Tensor:
        return float32(self.read(0, prod(self.shape[:-1]))).reshape(self.shape)

    @contextmanager
    def naming(self, first_row: int = 0) -> Iterator[None]:
        try:
            yield
        except Error as error:
            start = f" (rows count from {first_row})" if first_row else ""
            raise TensorError(f"tensor {self.name!r}{start}: {error}") from None

    def then(self, change: Callable[[Tensor], Tensor]) -> SourceTensor:
        """With a change to any rows that are read."""
        return replace(self, read=lambda start, stop: change(self.read(start, stop)))

    def slabs(self) -> Iterator[Tensor]:
        """All rows in order, a few megabytes at a time."""
        if self.size == 0:
            return
        rows = prod(self.shape[:-1])
        step = self.row_group * max(1, SLAB_VALUES // (self.row_group * self.shape[-1]))
        for start in range(0, rows, step):
            yield self.read(start, min(start + step, rows))


def _recut(rows: Tensor, length: int) -> Tensor:
    return rows.flatten()[: rows.numel() // length * length].view(-1, length)


def in_memory(name: str, values: Tensor, *, nbytes: int) -> SourceTensor:
    """Of float32 values, which take `nbytes` in the input."""
    rows = values.reshape(-1, values.shape[-1]).contiguous()
    return SourceTensor(name, tuple(values.shape), "f32", nbytes, lambda a, b: rows[a:b])


def transposed(tensor: SourceTensor) -> SourceTensor:
    """Each of its matrices, which are read whole."""
    *leading, rows, columns = tensor.own_shape
    turned = replace(
        tensor,
        shape=(*leading, columns, rows),
        orig_shape=None,
        is_transposed=not tensor.is_transposed,
        read_transposed=None,
    )
    if tensor.read_transposed is not None:
        return replace(turned, format=tensor.stored_format, read=tensor.read_transposed)
    # Where blocks span rows, they may span matrices too.
    count = prod(leading) if tensor.orig_shape else 1
    stored_rows, group = count * rows * columns // (tensor.shape[-1] or 1), count * columns

    def read(start: int, stop: int) -> Tensor:
        values = tensor.read(start // group * stored_rows, stop // group * stored_rows)
        values = float32(values) if is_quantized(tensor.format) else values
        return values.reshape(-1, rows, columns).mT.contiguous().view(-1, rows)

    format = "f32" if is_quantized(tensor.format) else tensor.format
    stored = tensor.stored_format
    return replace(turned, format=format, read=read, row_group=group, decoded_from=stored)


@dataclass
class Source:
    """A model under the names, and with the metadata, that it will have in the output."""

    tensors: list[SourceTensor]
    metadata: MutableMapping[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What the user should know before the work starts."""
    base: PathLike | None = None
    """An adapter's model."""

    @property
    def architecture(self) -> str | None:
        name = self.metadata.get("general.architecture")
        return name if isinstance(name, str) else None

    @property
    def is_for_llama_cpp(self) -> bool:
        return f"{self.architecture}.block_count" in self.metadata

    @property
    def is_adapter(self) -> bool:
        return self.metadata.get("general.type") == "adapter"

    def count(self, key: str) -> int:
        """One of the architecture's counts: the first layer's if they differ, 0 if absent."""
        value = self.metadata.get(f"{self.architecture}.{key}", 0)
        if isinstance(value, list) and value:
            value = value[0]
        return value if isinstance(value, int) else 0
