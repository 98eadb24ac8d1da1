"""Runs the float model on the batches, and hands out statistics a few layers at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn

from packmul import Error
from packmul._base.progress import progress_bar
from packmul.calibration.batches import Batch, evaluating
from packmul.calibration.skipping import Skipper
from packmul.calibration.statistics import ChannelSums, ProductSums, Statistics
from packmul.calibration.watching import Watcher

#: The Hessians that one pass gathers take no more than this, unless one alone does.
HESSIAN_BYTES = 1 << 30

#: The names of weights that multiply the same inputs.
Group = tuple[str, ...]


class _SeenEnough(BaseException):
    """Ends a pass early. No model's `except Exception` catches it."""


class Survey:
    """One pass for every weight's channel statistics; Hessians take further ones, on demand."""

    def __init__(
        self,
        model: nn.Module,
        matrices: Mapping[str, Tensor],
        batches: Sequence[Batch],
        *,
        progress: bool,
    ) -> None:
        self._model = model
        self._matrices = matrices
        self.batches = batches
        #: In the order in which the model first uses them.
        self._sums: dict[str, ChannelSums] = {}
        self._products = {batch: Counter[str]() for batch in batches}
        shown = progress_bar("Calibrating", len(batches), progress, "batches")
        with evaluating(model), shown:
            for batch in batches:
                self._survey(batch)
                shown.update()

    def channel_statistics(self) -> dict[str, Statistics]:
        """Of the weights that were reached."""
        return {name: sums.statistics() for name, sums in self._sums.items()}

    def groups(self, with_hessian: Collection[str]) -> Iterator[tuple[Group, Statistics]]:
        """The weights that were reached, in the model's order."""
        stages = self._stages(with_hessian)
        skipper = Skipper(self._model, self._sums)
        later = {group[0] for stage in stages for group in stage if _any_in(group, with_hessian)}
        for stage in stages:
            wanted = [group[0] for group in stage if group[0] in later]
            later.difference_update(wanted)
            products = self._checked_products(wanted, later, skipper) if wanted else {}
            for group in stage:
                yield group, (products.pop(group[0], None) or self._sums[group[0]]).statistics()

    def _survey(self, batch: Batch) -> None:
        unpadded = batch.unpadded

        def listen(name: str, expert: int, rows: Tensor) -> None:
            if name not in self._sums:
                self._sums[name] = ChannelSums(self._matrices[name])
            self._products[batch][name] += 1
            self._sums[name].add(expert, _without_padding(rows, unpadded))
            if not self._sums[name].squares[expert].isfinite().all():
                raise Error(
                    f"calibration batch {batch.index} gives {name} inputs that are NaN, infinite "
                    "or too large to square"
                )

        with Watcher(self._matrices, listen):
            batch.run(self._model)

    def _stages(self, with_hessian: Collection[str]) -> list[list[Group]]:
        # The same inputs give the same sums to the last bit, and no others do.
        sharing: dict[tuple[bool, int], list[str]] = defaultdict(list)
        for name, sums in self._sums.items():
            sharing[sums.is_stack, hash(sums.squares.numpy().tobytes())].append(name)
        stages: list[list[Group]] = [[]]
        held = 0
        for group in map(tuple, sharing.values()):
            if _any_in(group, with_hessian):
                size = ProductSums.bytes_needed(self._sums[group[0]], HESSIAN_BYTES)
                if held and held + size > HESSIAN_BYTES:
                    stages.append([])
                    held = 0
                held += size
            stages[-1].append(group)
        return stages

    def _checked_products(
        self, wanted: list[str], later: set[str], skipper: Skipper
    ) -> dict[str, ProductSums]:
        with suppress(Error):
            products = self._gather_products(wanted, later, skipper)
            if not skipper.has_skipped or all(p.saw_the_same_inputs for p in products.values()):
                return products
            del products
        skipper.give_up()
        return self._gather_products(wanted, later, skipper)

    def _gather_products(
        self, wanted: list[str], later: set[str], skipper: Skipper
    ) -> dict[str, ProductSums]:
        products = {name: ProductSums(self._sums[name], HESSIAN_BYTES) for name in wanted}
        with evaluating(self._model):
            for batch in self.batches:
                with skipper.resuming(batch, later), suppress(_SeenEnough):
                    self._add_products(batch, products, later)
        return products

    def _add_products(
        self, batch: Batch, products: dict[str, ProductSums], later: set[str]
    ) -> None:
        left = sum(self._products[batch][name] for name in products)
        unpadded = batch.unpadded

        def listen(name: str, expert: int, rows: Tensor) -> None:
            nonlocal left
            if name in products:
                products[name].add(expert, _without_padding(rows, unpadded))
                left -= 1
            # Running on to the next pass's first weight lets this block finish, and be skipped.
            if left <= 0 and (name in later or not later):
                raise _SeenEnough

        if left:
            with Watcher(self._matrices, listen):
                batch.run(self._model)


def _any_in(group: Group, names: Collection[str]) -> bool:
    return any(name in names for name in group)


def _without_padding(rows: Tensor, unpadded: Tensor | None) -> Tensor:
    has_a_row_a_token = unpadded is not None and len(rows) == len(unpadded)
    return (rows[unpadded] if has_a_row_a_token else rows).float()
