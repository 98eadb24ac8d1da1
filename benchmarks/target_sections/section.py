"""What every section is given, and the tables that it gives back."""

import dataclasses
import operator
import sys
from typing import Literal

from packmul.bench.machine import Machine
from packmul.bench.report import figure
from packmul.bench.timing import Timing

_RELATIONS = {"above": operator.gt, "at least": operator.ge, "at most": operator.le}


@dataclasses.dataclass(frozen=True)
class Options:
    machine: Machine
    formats: list[str]
    shape: tuple[int, int]
    seconds: float
    recorded_model: str
    tiny_llama: bool

    @property
    def weight(self) -> str:
        return f"a {self.shape[0]} x {self.shape[1]} weight"


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on a ratio."""

    name: str
    relation: Literal["above", "at least", "at most"]
    bound: float
    style: str = ".2f"

    @property
    def heading(self) -> str:
        return f"{self.name} (target: {self.relation} {self.bound:{self.style}})"

    def judge(self, ratio: float | None) -> str:
        if ratio is None:
            return "not measured"
        met = _RELATIONS[self.relation](ratio, self.bound)
        return f"{ratio:{self.style}}" + ("" if met else " **missed**")


@dataclasses.dataclass
class Table:
    title: str
    method: str
    columns: list[str]
    rows: list[list[str]] = dataclasses.field(default_factory=list)

    def add(self, *entries: str) -> None:
        """Adds a row, and shows it on stderr as progress."""
        self.rows.append(list(entries))
        print(f"{self.title}: {' | '.join(entries)}", file=sys.stderr, flush=True)

    def markdown(self) -> str:
        rule = ["---", *["---:"] * (len(self.columns) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in [self.columns, rule, *self.rows]]
        return "\n".join([f"### {self.title}", "", self.method, "", *lines])


def milliseconds(timing: Timing) -> str:
    return figure(timing.seconds * 1e3)
