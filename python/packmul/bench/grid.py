"""One shape of weight on one machine, and what is measured for each format and row count."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul.bench.machine import Machine
from packmul.bench.timing import Contender, Timing, WrongResultError, race
from packmul.bench.weights import Weight, gaussian, pack_like, random_weight

# With far fewer, a weight has so low a rank that the check of `fast` runs it again in float.
_DISTINCT_ROWS = 1024
# A dense peer's way that is so many times slower than its fastest cannot become the fastest.
_HOPELESS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One format at one shape and row count."""

    format: str
    shape: tuple[int, int]
    """Outputs, then inputs."""
    rows: int
    weight_bytes: int
    copies: int
    timings: dict[str, Timing]
    """By the contender's name."""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    def fastest(self, *peers: str) -> str | None:
        """The name of the fastest way of any of these peers, if one was timed."""
        names = (it for it in self.timings if it in peers or it.partition(" ")[0] in peers)
        return min(names, key=lambda name: self.timings[name].seconds, default=None)

    def seconds(self, *peers: str) -> float | None:
        return None if (name := self.fastest(*peers)) is None else self.timings[name].seconds

    def speed_over(self, *peers: str, ours: str = "packmul") -> float | None:
        theirs, own = self.seconds(*peers), self.seconds(ours)
        return theirs / own if theirs and own else None

    @property
    def gb_s(self) -> float:
        return self.weight_bytes / self.timings["packmul"].seconds / 1e9

    @property
    def gop_s(self) -> float:
        return 2 * self.rows * math.prod(self.shape) / self.timings["packmul"].seconds / 1e9

    def __str__(self) -> str:
        rows = f"{self.rows:,} row{'s' * (self.rows > 1)}"
        return f"{self.format}, {self.shape[0]} x {self.shape[1]}, {rows}"


@dataclasses.dataclass
class Grid:
    machine: Machine
    shape: tuple[int, int]
    rows: Sequence[int]
    seconds: float
    """How long each contender runs in each cell."""
    precision: str = "fast"
    patience: float = 30
    """A call that takes longer is timed once."""
    slow_dense_seconds: float = 0.5
    _slow: dict[Any, dict[str, Timing]] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def distinct(self) -> Tensor:
        """The values of the rows that this grid's weights are drawn from."""
        return random_weight((min(self.shape[0], _DISTINCT_ROWS), self.shape[1]))

    def drawn(self, format: str, distinct: Tensor, bias: Tensor | None = None) -> Weight:
        order = torch.randperm(self.shape[0], generator=torch.Generator().manual_seed(0))
        return Weight(self.machine, format, distinct, order % len(distinct), bias)

    def packed(self, format: str, bias: Tensor | None = None) -> Weight:
        return self.drawn(format, pack_like(self.distinct, format), bias)

    def dense(self, dtype: torch.dtype = torch.bfloat16, bias: Tensor | None = None) -> Weight:
        return self.drawn(str(dtype), self.distinct.to(dtype), bias)

    def inputs(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [gaussian(it, self.shape[1]).to(dtype).to(self.machine.device) for it in self.rows]

    def measure(
        self,
        weight: Weight,
        x: Tensor,
        contenders: Sequence[Contender],
        eager: Sequence[Contender] = (),
        **details: Any,
    ) -> Cell:
        """Races the contenders, and then those that are to run without a CUDA graph.

        A peer whose name starts with `dense` is the same for every format. In a dtype that the
        processor has no instructions for it can take seconds a call, so a slow one is timed once.
        """
        slow, device = self._slow.setdefault((len(x), x.dtype), {}), x.device
        size, copies = weight.tensor.nbytes, weight.copies(len(x))
        cell = Cell(weight.format, self.shape, len(x), size, copies, dict(slow), details)
        fresh = [it for it in contenders if it.name not in slow]
        try:
            cell.timings.update(race(fresh, self.seconds, self.patience, device))
            if eager:
                timings = race(eager, self.seconds, self.patience, device, eager=True)
                cell.timings.update({f"eager {name}": it for name, it in timings.items()})
        except WrongResultError as error:
            raise WrongResultError(f"{cell}: {error}") from None
        for name, timing in cell.timings.items():
            best = cell.seconds(name.partition(" ")[0]) or math.inf
            limit = min(self.slow_dense_seconds, _HOPELESS * best)
            if name.startswith("dense") and timing.seconds > limit:
                slow[name] = timing
        return cell
