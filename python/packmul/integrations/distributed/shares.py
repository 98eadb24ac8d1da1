"""Quantizes a matrix whose rows are spread over ranks, to the bits that one process would get.

Ranks first agree on the amax of each block that has rows on more than one. Each then quantizes its
own rows, and sends their codes and the scales of the blocks that start there.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from packmul._base.counting import divided_up
from packmul.integrations.distributed.lease import padded
from packmul.operands import Operand, quantize_operand
from packmul.operands.schemes import code_columns, scheme_of


class Rounding(NamedTuple):
    format: str
    scale_rule: str
    is_stochastic: bool


class Share:
    """One rank's part in one quantized copy. Rows are dealt out as `torch.chunk` does it."""

    def __init__(
        self, shape: tuple[int, int], rounding: Rounding, along_rows: bool, rank: int, ranks: int
    ) -> None:
        self.shape, self.rounding, self.along_rows = shape, rounding, along_rows
        self.scheme = scheme_of(rounding.format)
        self.block = self.scheme.block(*shape, along_rows)
        self.scale_columns = self.scheme.scales_shape(*shape, along_rows)[1]
        rows, height = shape[0], self.block[0]
        starts = [min(rows, other * divided_up(rows, ranks)) for other in range(ranks + 1)]
        self.start, self.stop = starts[rank : rank + 2]
        #: The rows of scales whose blocks lie on more than one rank.
        self.straddling = sorted({row // height for row in starts if row % height and row < rows})
        self.row_counts = _differences(starts)
        self.scale_row_counts = _differences([divided_up(row, height) for row in starts])
        self.code_row_bytes = code_columns(self.scheme.element, shape[1])
        self.scale_row_bytes = self.scale_columns * self.scheme.scale_dtype.itemsize
        self.code_bytes = max(self.row_counts) * self.code_row_bytes
        self.scale_bytes = max(self.scale_row_counts) * self.scale_row_bytes
        self.tensor_scales: list[Tensor] = []  # nvfp4's one

    def amax(self, values: Tensor) -> Tensor:
        """The magnitudes of which `message` needs the maximum over all ranks. Often none."""
        height, width = self.block
        amax = values.new_zeros(len(self.straddling), self.scale_columns)
        for place, row in self._own_straddling():
            part = values[max(0, row * height - self.start) : (row + 1) * height - self.start]
            of_columns = pad(part.abs().amax(0), (0, -self.shape[1] % width))
            amax[place] = of_columns.view(-1, width).amax(1)
        # A reduction may drop NaN. Inf spoils a block just as well.
        amax = amax.flatten().nan_to_num(torch.inf, torch.inf)
        if self.scheme.scaling != "nvfp4":
            return amax
        finite = values.abs().nan_to_num_(0, 0).amax() if len(values) else values.new_zeros(())
        return torch.cat([amax, finite[None]])

    def message(self, values: Tensor, amax: Tensor, seed: int | None) -> Tensor:
        """Bytes, as many on each rank."""
        height, amax = self.block[0], amax.float()
        # Zeros stand for the rows of the first block that lie on other ranks.
        has_any_height = self.scheme.scaling in ("row", "tensor")
        margin = 0 if has_any_height or not len(values) else self.start % height
        if margin:
            values = pad(values, (0, 0, margin, 0))
        least = None
        if straddling := self._own_straddling():
            size = self.scheme.scales_shape(len(values), self.shape[1], self.along_rows)
            least = amax.new_zeros(size)
            for place, row in straddling:
                first = place * self.scale_columns
                least[row - self.start // height] = amax[first : first + self.scale_columns]
        copy = quantize_operand(
            values,
            self.rounding.format,
            along_rows=self.along_rows,
            along_columns=not self.along_rows,
            scale_rule=self.rounding.scale_rule,
            seed=seed,
            first_row=self.start - margin,
            amax_rows=least if self.along_rows else None,
            amax_columns=None if self.along_rows else least,
            tensor_amax=amax[-1] if self.scheme.scaling == "nvfp4" else None,
        )[not self.along_rows]
        assert copy is not None
        self.tensor_scales = copy.parts()[2:]
        codes, scales = copy.codes[margin:], copy.scales[self.start % height > 0 :]
        return torch.cat([padded(codes, self.code_bytes), padded(scales, self.scale_bytes)])

    def joined(self, messages: Tensor) -> Operand:
        """The whole copy, from a row of `messages` for each rank."""
        codes, scales = messages.split([self.code_bytes, self.scale_bytes], 1)
        codes = _stacked(codes, self.row_counts, self.code_row_bytes)
        scales = _stacked(scales, self.scale_row_counts, self.scale_row_bytes)
        parts = codes, scales.view(self.scheme.scale_dtype), *self.tensor_scales
        return self.scheme.operand(parts, self.shape, self.along_rows)

    def _own_straddling(self) -> list[tuple[int, int]]:
        """Those with rows on this rank, each after its place in `straddling`."""
        if self.start == self.stop:
            return []
        edges = self.start // self.block[0], (self.stop - 1) // self.block[0]
        return [(place, row) for place, row in enumerate(self.straddling) if row in edges]


class Transfer:
    """One all-gather of several weights' copies.

    It starts at once, and runs in the background until somebody needs a copy.
    """

    def __init__(self, parts: Sequence[tuple[Share, Tensor, int | None]], group: Any) -> None:
        """Each part has a share, its rows and its seed."""
        own_amax = [share.amax(rows) for share, rows, _ in parts]
        amax = torch.cat(own_amax)
        if len(amax):
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)
        agreed = amax.split([len(own) for own in own_amax])
        messages = [
            share.message(rows, own, seed)
            for (share, rows, seed), own in zip(parts, agreed, strict=True)
        ]
        sent = torch.cat(messages)
        received = sent.new_empty(group.size(), len(sent))
        self._shares = [share for share, _, _ in parts]
        self._messages = received.split([len(message) for message in messages], 1)
        self._work = dist.all_gather_into_tensor(received.view(-1), sent, group, async_op=True)
        self._copies: list[Operand] = []

    def copies(self) -> list[Operand]:
        if self._work is not None:
            self._work.wait()
            pairs = zip(self._shares, self._messages, strict=True)
            self._copies = [share.joined(messages) for share, messages in pairs]
            self._work, self._messages = None, ()
        return self._copies


def _differences(starts: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(starts)]


def _stacked(parts: Tensor, counts: list[int], row_bytes: int) -> Tensor:
    kept = [part[: count * row_bytes] for part, count in zip(parts, counts, strict=True)]
    return torch.cat(kept).view(-1, row_bytes)
