"""A module that is fused by itself, such as one block of an image model."""

from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packmul._base.internals import without_hooks
from packmul._base.precision import precision
from packmul._native import Error
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.marks import Fusion, Verdicts, difference
from packmul.models.fusing import MARK
from packmul.tensor import PackedTensor


class Block(Fusion):
    """A subclass describes one class. `kinds.py` and `_base/fused_classes.py` list them."""

    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        super().__init__(model, verdicts)
        # The watch holds the module's attributes, and they hold this. Its alarm breaks that cycle.
        self.watch.attribute(model, "__class__")
        build = Builder()
        #: The table and the name of each parameter.
        self._places = build.parameters
        try:
            self.describe(build, Reader(model, "it", self.watch))
        except (UnfusableError, Error) as error:
            self.reason: str | None = str(error)
            return
        self.reason = "it has no packed weights"
        if any(isinstance(table[name], PackedTensor) for table, name in self._places):
            trial = partial(self._trial, model)
            self.reason = self.verdict(model, build.classes, tuple(build.classes), trial)

    @abstractmethod
    def describe(self, build: Builder, it: Reader) -> None:
        """Keeps the programs that `run` needs, but no module. It raises `UnfusableError`."""

    @abstractmethod
    def run(self, module: Any, arguments: dict[str, Any]) -> Any:
        """What the module's `forward` would return, or None for a call that it cannot serve."""

    @abstractmethod
    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        """Small arguments for the trial."""

    def compared(self, result: Any) -> tuple[Any, ...]:
        """What the trial compares of a result, row by row."""
        return result if isinstance(result, tuple) else (result,)

    def outcomes(self) -> dict[str, str | None]:
        return {"": self.reason}

    def needs_gradients(self, *inputs: Tensor) -> bool:
        if not torch.is_grad_enabled():
            return False
        parameters = (table[name] for table, name in self._places)
        return any(it.requires_grad for it in (*inputs, *parameters))

    def _trial(self, model: Any) -> str | None:
        twin = without_hooks(model)
        vars(twin)[MARK] = False
        arguments = self.example(model, torch.Generator().manual_seed(0))
        with torch.no_grad(), precision("exact"):
            ours, theirs = self.run(twin, arguments), twin(**arguments)
        pairs = zip(self.compared(ours), self.compared(theirs), strict=True)
        return next(filter(None, (difference(a, b) for a, b in pairs if b is not None)), None)
