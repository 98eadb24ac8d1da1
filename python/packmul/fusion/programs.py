"""The programs of one decoder: one for each layer that can be fused, and one for all of them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from packmul._base.internals import modules_of, without_hooks
from packmul._base.precision import current_precision, precision
from packmul._base.tensors import native_matrix
from packmul._native import Error, Node, Program
from packmul.fusion import OUTPUT_FLAGS
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.cache import pages_of
from packmul.fusion.families import FAMILIES, Position
from packmul.fusion.marks import TRIAL_TOKENS, Fusion, Verdicts, difference, fusion_of
from packmul.fusion.watch import Watch
from packmul.models.fusing import MARK
from packmul.tensor import PackedTensor


class Batch(NamedTuple):
    """Equally long sequences, of which only the last `outputs` tokens get a result."""

    tokens: int
    outputs: int
    cache: Any = None
    mask: NDArray[np.bool_] | None = None


@dataclass
class Stretch:
    """Consecutive layers as one program. It takes their input, then their rotary tables."""

    program: Program
    #: The heads and the head size of each layer's cache, by the layer's index.
    caches: dict[int, tuple[int, int]]
    rotary_kinds: list[tuple[str, ...]]
    #: The table and the name of each parameter.
    places: list[tuple[dict[str, Tensor], str]]
    classes: list[type[nn.Module]]
    watch: Watch

    def parameters(self) -> Iterator[Tensor]:
        return (table[name] for table, name in self.places)

    def needs_gradients(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and any(it.requires_grad for it in (x, *self.parameters()))

    def run(self, x: Tensor, tables: Sequence[Tensor], batches: Sequence[Batch]) -> Tensor:
        """The batches take x's tokens in turn, and so they do the result's."""
        size, tokens, width = x.shape
        mode = current_precision()
        rows = [x.reshape(-1, width), *(it.expand(size, tokens, -1).flatten(0, 1) for it in tables)]
        inputs = list(map(native_matrix, rows))
        # Both halves of a table are the same.
        inputs[1:] = [(it[0], it[1], it[2] // 2, *it[3:]) for it in inputs[1:]]
        fields = [
            (size, it.tokens, it.outputs, pages_of(it.cache, self.caches, x, mode), it.mask, None)
            for it in batches
        ]
        y = x.new_empty(size, sum(it.outputs for it in batches), width)
        output = native_matrix(y.view(-1, width))
        self.program.run(inputs, fields, output, mode, torch.get_num_threads())
        return y


class Programs(Fusion):
    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        super().__init__(model, verdicts)
        self.family = FAMILIES[type(model).__name__]
        self._config = model.config
        self.watch.answer(partial(dict, vars(model.config)))
        root = Reader(model, "", self.watch)
        stack = root.child(self.family.layers)
        count = min(self.watch.size(modules_of(stack.module)), model.config.num_hidden_layers)
        self._layers = [stack.child(str(index)) for index in range(count)]
        self._final_norm = root.child(self.family.final_norm)
        self.windows = [self.family.window(model.config, index) for index in range(count)]

        self.of_layers = WeakKeyDictionary[nn.Module, Stretch]()
        #: Why the other layers are not fused, by their index.
        self.reasons: dict[int, str] = {}
        for index, layer in enumerate(self._layers):
            watch = Watch()
            try:
                self.of_layers[layer.module] = self._alone(layer, index, watch)
            except (UnfusableError, Error) as error:
                self.reasons[index] = str(error)
            self.watch.include(watch)
        self.whole = self._whole()
        if self.of_layers and (reason := self._verdict(model)) is not None:
            self.of_layers.clear()
            self.whole, self.reasons = None, dict.fromkeys(range(count), reason)
        del self._layers, self._final_norm

    def are_current(self, model: Any) -> bool:
        return model.config is self._config and super().are_current(model)

    def outcomes(self) -> dict[str, str | None]:
        indices = range(len(self.windows))
        return {f"{self.family.layers}.{index}": self.reasons.get(index) for index in indices}

    def run(
        self, stretch: Stretch, model: Any, x: Tensor, positions: Tensor, batches: Sequence[Batch]
    ) -> Tensor:
        """From the embeddings of the tokens."""
        x = self.family.with_positions(model, x, positions)
        return stretch.run(x, self.tables(stretch, model, x, positions), batches)

    def tables(self, stretch: Stretch, model: Any, x: Tensor, positions: Tensor) -> list[Tensor]:
        pairs = (self.family.rotary_tables(model, x, positions, it) for it in stretch.rotary_kinds)
        return [it for pair in pairs for it in pair]

    def _alone(self, layer: Reader, index: int, watch: Watch) -> Stretch:
        check_layer(layer, self._layers, self._config)
        if not getattr(self._config, "is_causal", True):
            raise UnfusableError("it is not causal")
        return self._stretch([index], watch, ends_in_norm=False)

    def _whole(self) -> Stretch | None:
        if self.reasons or not self._layers or any(it.has_hooks() for it in self._layers):
            return None
        try:
            build = Builder()
            build.norm(self._final_norm, build.operators.input(self._config.hidden_size))
        except (UnfusableError, Error):
            return None
        # All that it reads is watched by now.
        return self._stretch(range(len(self._layers)), Watch(), ends_in_norm=True)

    def _stretch(self, indices: Sequence[int], watch: Watch, *, ends_in_norm: bool) -> Stretch:
        family, config, build = self.family, self._config, Builder()
        x = build.operators.input(config.hidden_size)
        rotaries: dict[tuple[str, ...], tuple[Node, ...]] = {}
        caches = {}
        for index in indices:
            if (kind := family.rotary_kind(config, index)) not in rotaries:
                rotaries[kind] = tuple(map(build.operators.input, family.rotary_widths(config)))
            layer = Reader(self._layers[index].module, "it", watch)
            build.classes.append(type(layer.module))
            x = family.layer(build, layer, x, Position(index, self.windows[index], rotaries[kind]))
            caches[index] = build.cache_shape
        if ends_in_norm:
            norm = Reader(self._final_norm.module, self._final_norm.name, watch)
            x = build.norm(norm, x, family.norm_offset)
        program = build.operators.finish(x)
        return Stretch(program, caches, list(rotaries), build.parameters, build.classes, watch)

    def _verdict(self, model: Any) -> str | None:
        """Why the programs are not to be trusted, from a trial of one layer of each kind."""
        weights = (it for stretch in self.of_layers.values() for it in stretch.parameters())
        if not any(isinstance(it, PackedTensor) for it in weights):
            return "it has no packed weights"
        kinds: dict[tuple[object, ...], int] = {}
        for stretch in self.of_layers.values():
            (index,) = stretch.caches
            kinds.setdefault((*stretch.classes, *stretch.rotary_kinds), index)
        classes = {it for kind in kinds for it in kind if isinstance(it, type)}
        trial = partial(self._trial, model, list(kinds.values()))
        return self.verdict(model, classes, (frozenset(kinds), self.whole is None), trial)

    def _trial(self, model: Any, indices: list[int]) -> str | None:
        stretch = self._stretch(indices, Watch(), ends_in_norm=self.whole is not None)
        twin = self._with_only(model, indices)
        dtype = model.dtype
        random = torch.Generator().manual_seed(0)
        # Small, so that what the layers add is most of the result.
        x = 0.02 * torch.randn(1, TRIAL_TOKENS, self._config.hidden_size, generator=random)
        x, positions = x.to(dtype), torch.arange(TRIAL_TOKENS)[None]
        with torch.no_grad(), precision("exact"):
            output = type(twin).forward(twin, inputs_embeds=x, use_cache=False, return_dict=True)
            ours = self.run(stretch, twin, x, positions, [Batch(TRIAL_TOKENS, TRIAL_TOKENS)])
        self.verdicts.output_type = type(output)
        return difference(ours, output.last_hidden_state)

    def _with_only(self, model: Any, indices: list[int]) -> Any:
        """An unfused model of these layers. It shares their weights, but no hook sees it."""
        config = copy.copy(self._config)
        if types := vars(config).get("layer_types"):
            vars(config)["layer_types"] = [types[index] for index in indices]
        vars(config).update(dict.fromkeys(["_output_attentions", *OUTPUT_FLAGS], False))
        twin = without_hooks(model)
        layers = nn.ModuleList(without_hooks(self._layers[index].module) for index in indices)
        children = modules_of(twin)
        children.update({name: without_hooks(it) for name, it in children.items()})
        children.update({self.family.layers: layers, "drop": nn.Identity()})
        if self.whole is None:
            children[self.family.final_norm] = nn.Identity()
        vars(twin).update({"config": config, MARK: False})
        return twin


def check_layer(layer: Reader, layers: list[Reader], config: Any) -> None:
    """Refuses a layer whose `forward` a program cannot stand for, whatever is inside it."""
    if config._attn_implementation not in ("eager", "sdpa"):
        raise UnfusableError(f"it attends with {config._attn_implementation}")
    if not type(layer.module).__module__.startswith("transformers."):
        raise UnfusableError(f"it is a {layer.kind}, for which there is no operator")
    if layer.is_intercepted():
        raise UnfusableError("it has a pre-hook, or a forward of its own")
    if sum(it.module is layer.module for it in layers) > 1:
        raise UnfusableError("it is in the model twice")


def programs_of(model: Any) -> Programs | None:
    """Those of its present modules and weights, or None if it is not to be fused."""
    return fusion_of(model, Programs)
