"""What is known of the inputs that a weight multiplies."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

UNREACHED = "never reached, so rounded without statistics"
NOT_A_PRODUCT = "not a weight of the running model as stored, so rounded without statistics"
IDLE_EXPERTS = "some experts never reached, so rounded by the others' statistics"
DEAD_CHANNELS = "dead input channels, which were zero throughout"
SINGULAR = "a singular Hessian, which was damped; more data would help"

_PANEL = 512


@dataclass(frozen=True)
class Statistics:
    """A stack of experts has a leading dimension in `importance`, and perhaps in `hessian`."""

    importance: Tensor
    """Each channel's mean square."""
    magnitudes: Tensor
    """Each channel's mean absolute value."""
    peaks: Tensor
    hessian: Tensor | None = None
    notes: tuple[str, ...] = ()

    def divided(self, scale: Tensor) -> Statistics:
        """Those of x / scale."""
        hessian = None if self.hessian is None else (self.hessian / scale).div_(scale[:, None])
        importance = self.importance / scale.square()
        return Statistics(
            importance, self.magnitudes / scale, self.peaks / scale, hessian, self.notes
        )

    def of_expert(self, expert: int) -> Statistics:
        hessian = self.hessian
        if hessian is not None and hessian.dim() == 3:
            hessian = hessian[expert]
        return replace(self, importance=self.importance[expert], hessian=hessian)

    def pooled(self) -> Statistics:
        """One set for all experts."""
        if self.importance.dim() == 1:
            return self
        hessian = self.hessian
        if hessian is not None and hessian.dim() == 3:
            hessian = hessian.mean(0)
        return replace(self, importance=self.importance.mean(0), hessian=hessian)

    def with_lookups(self) -> Statistics:
        """For a head that is also the embedding, where an error counts in every channel."""
        floor = self.importance.median()
        hessian = None if self.hessian is None else self.hessian.clone()
        if hessian is not None:
            hessian.diagonal().add_(floor)
        return replace(self, importance=self.importance + floor, hessian=hessian)


class ChannelSums:
    """Running sums over the inputs of one matrix, or of each in a stack."""

    def __init__(self, matrix: Tensor) -> None:
        self.is_stack = matrix.dim() == 3
        experts, channels = len(matrix) if self.is_stack else 1, matrix.shape[-1]
        self.counts = torch.zeros(experts, dtype=torch.float64, device="cpu")
        self.squares = self.counts.new_zeros(experts, channels)
        self._magnitudes = self.counts.new_zeros(channels)
        self._peaks = self.counts.new_zeros(channels)

    def add(self, expert: int, rows: Tensor) -> None:
        sizes = rows.abs()
        self.counts[expert] += len(rows)
        self._magnitudes += sizes.sum(0).cpu()
        self._peaks = self._peaks.maximum(sizes.amax(0).cpu())
        self.squares[expert] += sizes.square_().sum(0).cpu()

    def statistics(self) -> Statistics:
        total, is_idle = self.counts.sum(), self.counts == 0
        importance = self.squares / self.counts[:, None]
        importance[is_idle] = self.squares.sum(0) / total
        findings = {IDLE_EXPERTS: is_idle.any(), DEAD_CHANNELS: (self._peaks == 0).any()}
        return Statistics(
            (importance if self.is_stack else importance[0]).float(),
            (self._magnitudes / total).float(),
            self._peaks.float(),
            notes=tuple(note for note, holds in findings.items() if holds),
        )


class ProductSums:
    """Running sums of x xᵀ over inputs whose `ChannelSums` are known."""

    def __init__(self, known: ChannelSums, byte_limit: int) -> None:
        self._known = known
        channels = known.squares.shape[1]
        count = self.bytes_needed(known, byte_limit) // (4 * channels**2)
        self._sums = torch.zeros(count, channels, channels, dtype=torch.float32, device="cpu")

    @staticmethod
    def bytes_needed(known: ChannelSums, byte_limit: int) -> int:
        """Experts share one Hessian if one for each would pass the limit."""
        experts, channels = known.squares.shape
        each = 4 * channels**2
        return each * experts if each * experts <= byte_limit else each

    def add(self, expert: int, rows: Tensor) -> None:
        sums, rows = self._sums[expert % len(self._sums)], rows.cpu()
        # It is symmetric, so the lower half will do.
        for start in range(0, len(sums), _PANEL):
            panel = slice(start, start + _PANEL)
            sums[start:, panel].addmm_(rows[:, start:].T, rows[:, panel])

    @property
    def saw_the_same_inputs(self) -> bool:
        found = self._sums.diagonal(dim1=1, dim2=2).sum(0).double()
        expected = self._known.squares.sum(0)
        return torch.allclose(found, expected, rtol=1e-3, atol=1e-6 * float(expected.median()))

    def statistics(self) -> Statistics:
        """Turns the sums into Hessians in place, so it is called once."""
        known = self._known.statistics()
        is_shared = len(self._sums) == 1
        counts = self._known.counts.sum(0, keepdim=True) if is_shared else self._known.counts
        diagonals = known.pooled().importance[None] if is_shared else known.importance
        is_singular = False
        for sums, count, diagonal in zip(self._sums, counts.tolist(), diagonals, strict=True):
            sums.tril_(-1).div_(max(count, 1))
            sums += sums.T.clone()
            sums.diagonal().copy_(diagonal)
            is_singular = is_singular or _is_singular(sums, count)
            # Few samples show correlations that are not there, and feedback would fit them.
            sums *= 1 - (len(sums) / (len(sums) + count)) ** 2
            sums.diagonal().copy_(diagonal)
        notes = (*known.notes, SINGULAR) if is_singular else known.notes
        return replace(known, hessian=self._sums[0] if is_shared else self._sums, notes=notes)


def _is_singular(hessian: Tensor, samples: float) -> bool:
    return samples < len(hessian) or bool(torch.linalg.cholesky_ex(hessian).info)
