"""The programs of one encoder: one for each layer that can be fused, and one for all of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from packmul._base.internals import is_compiled_in_place, modules_of, without_hooks
from packmul._base.precision import precision
from packmul._native import Error
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.calls import is_unchanged
from packmul.fusion.encoder_families import ENCODERS
from packmul.fusion.marks import TRIAL_TOKENS, Fusion, Verdicts, difference
from packmul.fusion.programs import BIAS_OF_UNFUSED, Batch, Stretch, check_layer
from packmul.fusion.watch import Watch
from packmul.tensor import PackedTensor


class EncoderPrograms(Fusion):
    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        super().__init__(model, verdicts)
        self.family, self._config = ENCODERS[type(model).__name__], model.config
        self.watch.answer(partial(dict, vars(model.config)))
        #: The index and the program of each layer that has one.
        self.of_layers = WeakKeyDictionary[nn.Module, tuple[int, Stretch]]()
        self.whole: Stretch | None = None
        self._outcomes: dict[str, str | None] = {}
        try:
            self._build(model)
        except UnfusableError as error:
            self.of_layers.clear()
            self._outcomes = dict.fromkeys(self._outcomes or [""], str(error))

    def are_current(self, model: Any) -> bool:
        return model.config is self._config and super().are_current(model)

    def outcomes(self) -> dict[str, str | None]:
        return self._outcomes

    def _build(self, model: Any) -> None:
        root = Reader(model, "", self.watch)
        stack = root.at(self.family.layers)
        self.watch.size(modules_of(stack.module))
        layers = [stack.child(name) for name in modules_of(stack.module)]
        kinds: dict[tuple[type, ...], Any] = {}
        for index, layer in enumerate(layers):
            watch, reason = Watch(), None
            try:
                check_layer(layer, layers, self._config)
                if self.family.hands_on_bias and index and layers[0].module not in self.of_layers:
                    raise UnfusableError(BIAS_OF_UNFUSED)
                stretch = self._stretch(model, [layer], watch)
                self.of_layers[layer.module] = index, stretch
                kinds.setdefault(tuple(stretch.classes), layer.module)
            except (UnfusableError, Error) as error:
                reason = str(error)
            self._outcomes[f"{self.family.layers}.{layer.name}"] = reason
            self.watch.include(watch)
        if not kinds:
            return
        weights = (it for _, stretch in self.of_layers.values() for it in stretch.parameters())
        if not any(isinstance(it, PackedTensor) for it in weights):
            raise UnfusableError("it has no packed weights")
        # A call's own mask serves the programs, so nothing may change it on the way to a layer.
        holder, _, _ = self.family.layers.rpartition(".")
        loops = [root.at(holder)] if holder else []
        forwards = [self.watch.attribute(type(it.module), "forward") for it in (root, *loops)]
        if any(it.is_intercepted() for it in loops) or not all(map(is_unchanged, forwards)):
            raise UnfusableError("the loop over its layers has a pre-hook, or has been replaced")
        classes = {it for kind in kinds for it in kind}
        trial = partial(self._trial, model, list(kinds.values()))
        if reason := self.verdict(model, classes, frozenset(kinds), trial):
            raise UnfusableError(reason)
        if len(self.of_layers) < len(layers) or any(it.has_hooks() for it in layers):
            return
        if _can_hand_on(loops, layers):
            self.whole = self._stretch(model, layers, Watch())  # all that it reads is watched

    def _stretch(self, model: Any, layers: Sequence[Reader], watch: Watch) -> Stretch:
        build = Builder()
        x = build.operators.input(self._config.hidden_size)
        for it in layers:
            build.classes.append(type(it.module))
            layer = Reader(it.module, "it", watch)
            x = self.family.layer(build, layer, x, Reader(model, "", watch))
        return Stretch(build.operators.finish(x), {}, [], build.parameters, build.classes, watch)

    def _trial(self, model: Any, layers: list[Any]) -> str | None:
        random = torch.Generator().manual_seed(0)
        shape = 1, TRIAL_TOKENS, self._config.hidden_size
        for layer in layers:
            _, stretch = self.of_layers[layer]
            # Small, so that what the layer adds is most of the result.
            x = (0.02 * torch.randn(shape, generator=random)).to(next(stretch.parameters()).dtype)
            with torch.no_grad(), precision("exact"):
                theirs = self.family.forward(model, without_hooks(layer), x)
                ours = stretch.run(x, (), [Batch(TRIAL_TOKENS, TRIAL_TOKENS)])
            if reason := difference(ours, theirs[0] if isinstance(theirs, tuple) else theirs):
                return reason
        return None


def _can_hand_on(loops: list[Reader], layers: list[Reader]) -> bool:
    """Whether the call of each layer reaches our `forward` directly. Else it would run again."""
    kind, *others = {type(it.module) for it in layers}
    is_compiled = any(is_compiled_in_place(it.module) for it in (*loops, *layers))
    return not others and not is_compiled and is_unchanged(kind.forward)
