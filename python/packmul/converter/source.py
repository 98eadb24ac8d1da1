"""What every kind of input becomes: tensors that are read in rows, and metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from packmul import PackedTensor
from packmul.checkpoints.source import PathLike
from packmul.quantizers.fine_tunes import FineTune
from packmul.recipe.places import Matrix

FLOAT_FORMATS = ("f32", "f16", "bf16")
INTEGER_FORMATS = ("i8", "i16", "i32", "i64")
SLAB_VALUES = 1 << 21


def is_quantized(format: str) -> bool:
    return format not in (*FLOAT_FORMATS, "f64", *INTEGER_FORMATS)


def dense(rows: Tensor) -> Tensor:
    return rows.dequantize(torch.float32) if isinstance(rows, PackedTensor) else rows.float()


@dataclass(frozen=True)
class SourceTensor:
    """A tensor that is still on disk."""

    name: str
    shape: tuple[int, ...]
    """As stored, which is not the true shape where `orig_shape` gives that."""
    format: str
    """The ggml type of what `read` returns."""
    nbytes: int
    read: Callable[[int, int], Tensor]
    """Gives the rows from one index up to another, as a matrix."""
    row_group: int = 1
    """Both indices must be multiples of this."""
    orig_shape: tuple[int, ...] | None = None
    decoded_from: str | None = None
    """The format in the file, where `read` has to return float values."""
    origin: str | None = None
    """Its name in the transformers model, if it has been given another."""
    fine_tune: Callable[[int], FineTune | None] | None = None
    """For a weight with a delta or adapters: samples it, in rows of this length if it has such."""
    is_transposed: bool = False
    """Whether it is the transpose of the tensor of this name, whose inputs run down its columns."""
    matrix: Matrix | None = None
    """The model's weight that it is, or is a part of, if the model is known."""
    obstacle: str | None = None
    """Why that model cannot run it packed."""

    @property
    def stored_format(self) -> str:
        return self.decoded_from or self.format

    @property
    def size(self) -> int:
        return prod(self.shape)

    def slabs(self) -> Iterator[Tensor]:
        """All rows in order, a few megabytes at a time."""
        if self.size == 0:
            return
        rows = prod(self.shape[:-1])
        step = self.row_group * max(1, SLAB_VALUES // (self.row_group * self.shape[-1]))
        for start in range(0, rows, step):
            yield self.read(start, min(start + step, rows))


def transposed(tensor: SourceTensor) -> SourceTensor:
    """Each of its matrices, which are read whole."""
    *leading, rows, columns = tensor.orig_shape or tensor.shape
    # Where blocks span rows, they may span matrices too.
    count = prod(leading) if tensor.orig_shape else 1
    stored_rows, group = count * rows * columns // (tensor.shape[-1] or 1), count * columns

    def read(start: int, stop: int) -> Tensor:
        values = tensor.read(start // group * stored_rows, stop // group * stored_rows)
        values = dense(values) if is_quantized(tensor.format) else values
        return values.reshape(-1, rows, columns).mT.contiguous().view(-1, rows)

    return replace(
        tensor,
        shape=(*leading, columns, rows),
        format="f32" if is_quantized(tensor.format) else tensor.format,
        read=read,
        row_group=group,
        orig_shape=None,
        decoded_from=tensor.stored_format,
        is_transposed=not tensor.is_transposed,
    )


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
