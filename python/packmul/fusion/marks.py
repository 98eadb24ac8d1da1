"""What every kind of fused module shares: how it holds its programs, and their trial."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from torch import Tensor

from packmul._base.internals import modules_of
from packmul.fusion.watch import Watch
from packmul.models.fusing import MARK

TRIAL_TOKENS = 5
_TRIAL_BOUND, _TRIAL_BOUND_IN_16_BITS = 1e-3, 0.05


@dataclass
class Verdicts:
    """Outlasts a model's programs, so that building them again needs no second trial."""

    known: dict[object, str | None] = field(default_factory=dict)
    output_type: Any = None


class Fusion(ABC):
    """The programs of one module. Once it is built, it keeps no module alive."""

    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        self.watch, self.verdicts = Watch(), verdicts
        self._children = modules_of(model)

    def are_current(self, model: Any) -> bool:
        return modules_of(model) is self._children and self.watch.holds()

    @abstractmethod
    def outcomes(self) -> dict[str, str | None]:
        """For each part by its name in the module: why it is not fused, or None."""

    def verdict(
        self, model: Any, classes: Iterable[type], kind: object, trial: Callable[[], str | None]
    ) -> str | None:
        """The trial's, which runs again only for another kind or when their code is replaced."""
        code = [self.watch.attribute(it, "forward") for it in (type(model), *classes)]
        names = vars(sys.modules[type(model).__module__])
        code += [self.watch.item(names, name) for name, it in names.items() if callable(it)]
        key = kind, frozenset(code)
        if key not in self.verdicts.known:
            try:
                self.verdicts.known[key] = trial()
            except Exception as error:  # whatever the model's own code raises
                return f"its trial raised {error!r}"
        return self.verdicts.known[key]


def difference(ours: Tensor, theirs: Tensor) -> str | None:
    """Why a trial has failed, if it has."""
    errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)
    error = float(errors.median())  # in 16 bits, a row may go to another expert
    if error <= (_TRIAL_BOUND if ours.dtype.itemsize > 2 else _TRIAL_BOUND_IN_16_BITS):
        return None
    return f"its forward differs from the operators for its family, by {error:.2g} in a trial"


Kind = TypeVar("Kind", bound=Fusion)


class Mark:
    """Holds a module's programs. Copies and pickles get a plain True, and build their own."""

    def __init__(self) -> None:
        self.programs: Fusion | None = None
        self.verdicts = Verdicts()
        self._alarms: list[ref[Any]] = []

    def build(self, model: Any, kind: type[Kind]) -> Kind:
        self.programs = None  # frees the old weights first
        self.programs = programs = kind(model, self.verdicts)
        self._alarms = programs.watch.alarms(partial(_drop_programs, ref(self)))
        return programs

    def __reduce__(self) -> tuple[type[bool], tuple[bool]]:
        return bool, (True,)


def _drop_programs(weak_mark: ref[Mark], _: object) -> None:
    """They share the memory of weights that the user has let go of."""
    if (mark := weak_mark()) is not None:
        mark.programs = None


def fusion_of(model: Any, kind: type[Kind]) -> Kind | None:
    """That of its present modules and weights, or None if it is not to be fused."""
    state = vars(model)
    if not (mark := state.get(MARK)):
        return None
    if not isinstance(mark, Mark):
        mark = state[MARK] = Mark()
    if isinstance(programs := mark.programs, kind) and programs.are_current(model):
        return programs
    del programs
    return mark.build(model, kind)
