"""Runs the float model on the batches, and hands out statistics a few layers at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from packmul import Error
from packmul._base.progress import progress_bar
from packmul.calibration.batches import Batch, copied, evaluating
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
        self._batches = batches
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
        # The same inputs give the same sums to the last bit, and no others do.
        sharing: dict[tuple[bool, int], list[str]] = defaultdict(list)
        for name, sums in self._sums.items():
            sharing[sums.is_stack, hash(sums.squares.numpy().tobytes())].append(name)
        later = {it[0] for it in sharing.values() if any(name in with_hessian for name in it)}
        skipper = _Skipper(self._model, self._sums)
        for stage in self._stages(map(tuple, sharing.values()), later):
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

    def _stages(self, groups: Iterable[Group], with_hessian: Collection[str]) -> list[list[Group]]:
        stages: list[list[Group]] = [[]]
        held = 0
        for group in groups:
            if group[0] in with_hessian:
                size = ProductSums.bytes_needed(self._sums[group[0]], HESSIAN_BYTES)
                if held and held + size > HESSIAN_BYTES:
                    stages.append([])
                    held = 0
                held += size
            stages[-1].append(group)
        return stages

    def _checked_products(
        self, wanted: list[str], later: set[str], skipper: _Skipper
    ) -> dict[str, ProductSums]:
        with suppress(Error):
            products = self._gather_products(wanted, later, skipper)
            if not skipper.has_skipped or all(p.saw_the_same_inputs for p in products.values()):
                return products
            del products
        skipper.give_up()
        return self._gather_products(wanted, later, skipper)

    def _gather_products(
        self, wanted: list[str], later: set[str], skipper: _Skipper
    ) -> dict[str, ProductSums]:
        products = {name: ProductSums(self._sums[name], HESSIAN_BYTES) for name in wanted}
        with evaluating(self._model):
            for batch in self._batches:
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


def _without_padding(rows: Tensor, unpadded: Tensor | None) -> Tensor:
    has_a_row_a_token = unpadded is not None and len(rows) == len(unpadded)
    return (rows[unpadded] if has_a_row_a_token else rows).float()


class _Skipper:
    """Lets a pass through a model start where the last one stopped.

    In a list of blocks, those that are done return the output of the last of them at once. That is
    right if each block feeds only the next. Other models compute something else or fail, so the
    caller checks what it sees.
    """

    def __init__(self, model: nn.Module, weights: Collection[str]) -> None:
        self._weights_in: dict[nn.Module, set[str]] = {}
        self._list_of: dict[nn.Module, str] = {}
        within: dict[str, set[str]] = defaultdict(set)
        for name in weights:
            for prefix in accumulate((f"{part}." for part in name.split(".")[:-1]), initial=""):
                within[prefix].add(name)
        for prefix, blocks in _block_lists(model, ""):
            for key, block in blocks.named_children() if within[prefix] else ():
                self._weights_in[block] = within[f"{prefix}{key}."]
                self._list_of[block] = prefix
        self._done: set[tuple[Batch, nn.Module]] = set()
        self._outputs: dict[tuple[Batch, str], Any] = {}

    @property
    def has_skipped(self) -> bool:
        return bool(self._done)

    def give_up(self) -> None:
        """From now on every block runs."""
        for held in (self._list_of, self._done, self._outputs):
            held.clear()

    @contextmanager
    def resuming(self, batch: Batch, later: Collection[str]) -> Iterator[None]:
        """`later` names the weights whose inputs a later pass has to see."""
        own = {block: vars(block).get("forward") for block in self._list_of}
        try:
            for block in own:
                vars(block)["forward"] = partial(self._call, block, block.forward, batch, later)
            yield
        finally:
            for block, forward in own.items():
                vars(block).pop("forward", None)
                if forward is not None:
                    vars(block)["forward"] = forward

    def _call(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        batch: Batch,
        later: Collection[str],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        place = batch, self._list_of[block]
        if (batch, block) in self._done:
            return copied(self._outputs[place])
        output = forward(*args, **kwargs)
        # A block without weights, such as one activation, may be called in several places.
        is_passed = bool(self._weights_in[block]) and self._weights_in[block].isdisjoint(later)
        if later and is_passed:
            self._outputs[place] = copied(output)
            for earlier, blocks in self._list_of.items():
                if blocks == place[1]:
                    self._done.add((batch, earlier))
                if earlier is block:
                    break
        return output


def _block_lists(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists, each with what its blocks' names start with."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _block_lists(child, f"{prefix}{name}.")
