"""Lets a pass through a model start where the last one stopped.

In a list of blocks, those that are done return the output of the last of them at once. That is
right if each block feeds only the next. Other models compute something else or fail, so the caller
checks what it sees.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

from torch import nn

from packmul.calibration.batches import Batch, copied


class Skipper:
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
