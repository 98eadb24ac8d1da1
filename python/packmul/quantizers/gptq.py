"""GPTQ: rounds a weight column by column, and lets later columns make up for each one's error.

With the Hessian as (A + I) D (A + I)^T, A strictly upper, column k is rounded from its own values
plus the errors so far times A[:, k]. That takes one factorization and no inverse. Scales are fixed
beforehand, so the columns can go in order of importance and the result is an ordinary weight.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from packmul._base.internals import DisableAutocast
from packmul._native import Error, Weight
from packmul._storage.families import family_of

_BATCH_COLUMNS = 128
#: Added to the diagonal, as shares of its mean. The last outweighs any rounding of a true Hessian.
_DAMPINGS = 0.01, 0.1, 1.0


def refined(weight: Weight, values: Tensor, hessians: Tensor) -> Weight:
    """The same scales with better codes. Each Hessian serves an equal part of the rows."""
    family, nearest = family_of(weight.format), _rounder(weight.format.levels)
    round_part = partial(_rounded, group_values=family.group, nearest=nearest)
    parts = (it.chunk(len(hessians)) for it in (values, *family.grids(weight)))
    with DisableAutocast():
        rounded = torch.cat(list(map(round_part, *parts, hessians)))
    return family.with_values(weight, rounded)


def _rounder(codes: Sequence[float]) -> Callable[[Tensor], Tensor]:
    levels = sorted(set(codes))
    if levels == [int(levels[0]) + step for step in range(len(levels))]:
        return lambda steps: steps.round_().clamp_(levels[0], levels[-1])
    table = torch.tensor(levels, dtype=torch.float32, device="cpu")
    borders = (table[1:] + table[:-1]) / 2
    return lambda steps: table[torch.bucketize(steps, borders)]


def _feedback(hessian: Tensor) -> Tensor:
    """A + I, transposed."""
    backwards = hessian.flip(0, 1) / hessian.diagonal().mean().clamp_min(1e-30)
    added = 0.0
    for damping in _DAMPINGS:
        backwards.diagonal().add_(damping - added)
        added = damping
        lower, failure = torch.linalg.cholesky_ex(backwards)
        if not failure:
            shares: Tensor = (lower / lower.diagonal()).flip(0, 1).t().contiguous()
            return shares
    raise Error("quantize: the hessian is no mean of x x^T, since it is far from positive.")


def _rounded(
    values: Tensor,
    steps: Tensor,
    origins: Tensor,
    hessian: Tensor,
    group_values: int,
    nearest: Callable[[Tensor], Tensor],
) -> Tensor:
    """Works on transposes, so that a column lies in one piece."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    shares = _feedback(hessian[order][:, order])
    groups = (order // group_values).tolist()
    steps, origins = steps.t().contiguous(), origins.t().contiguous()
    inverses = steps.reciprocal().nan_to_num_(0, 0, 0)
    errors = values.t()[order].float().contiguous()  # each column's values, until it is rounded
    result = torch.empty_like(errors)
    for first in range(0, len(order), _BATCH_COLUMNS):
        batch = slice(first, first + _BATCH_COLUMNS)
        targets = torch.addmm(errors[batch], shares[batch, :first], errors[:first])
        for place, (target, column) in enumerate(
            zip(targets, order[batch].tolist(), strict=True), first
        ):
            group = groups[place]
            target.addmv_(errors[first:place].t(), shares[place, first:place])
            levels = nearest(target.sub_(origins[group]).mul_(inverses[group]))
            errors[place] -= torch.addcmul(origins[group], levels, steps[group], out=result[column])
    return result.t()
