"""The programs of one decoder: one for each layer that can be fused, and one for all of them."""

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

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
from packmul.fusion.watch import Watch
from packmul.models.fusing import MARK
from packmul.tensor import PackedTensor

_TRIAL_TOKENS = 5
_TRIAL_BOUND, _TRIAL_BOUND_IN_16_BITS = 1e-3, 0.05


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
            (size, it.tokens, it.outputs, pages_of(it.cache, self.caches, x, mode), it.mask)
            for it in batches
        ]
        y = x.new_empty(size, sum(it.outputs for it in batches), width)
        output = native_matrix(y.view(-1, width))
        self.program.run(inputs, fields, output, mode, torch.get_num_threads())
        return y


@dataclass
class Verdicts:
    """Outlasts a model's programs, so that building them again needs no second trial."""

    known: dict[object, str | None] = field(default_factory=dict)
    output_type: Any = None


class Programs:
    """Once it is built, it keeps no module alive. The model holds it, through a `Mark`."""

    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        self.family = FAMILIES[type(model).__name__]
        self.watch, self.verdicts = Watch(), verdicts
        self._children, self._config = modules_of(model), model.config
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
        is_same = modules_of(model) is self._children and model.config is self._config
        return is_same and self.watch.holds()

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
        config = self._config
        if config._attn_implementation not in ("eager", "sdpa"):
            raise UnfusableError(f"it attends with {config._attn_implementation}")
        if not getattr(config, "is_causal", True):
            raise UnfusableError("it is not causal")
        if not type(layer.module).__module__.startswith("transformers."):
            raise UnfusableError(f"it is a {layer.kind}, for which there is no operator")
        if layer.is_intercepted():
            raise UnfusableError("it has a pre-hook, or a forward of its own")
        if sum(it.module is layer.module for it in self._layers) > 1:
            raise UnfusableError("it is in the model twice")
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
        code = [self.watch.attribute(it, "forward") for it in (type(model), *classes)]
        names = vars(sys.modules[type(model).__module__])
        code += [self.watch.item(names, name) for name, it in names.items() if callable(it)]
        key = frozenset(kinds), frozenset(code), self.whole is None
        if key not in self.verdicts.known:
            try:
                self.verdicts.known[key] = self._trial(model, list(kinds.values()))
            except Exception as error:  # whatever the model's own code raises
                return f"its trial raised {error!r}"
        return self.verdicts.known[key]

    def _trial(self, model: Any, indices: list[int]) -> str | None:
        stretch = self._stretch(indices, Watch(), ends_in_norm=self.whole is not None)
        twin = self._with_only(model, indices)
        dtype = model.dtype
        random = torch.Generator().manual_seed(0)
        # Small, so that what the layers add is most of the result.
        x = 0.02 * torch.randn(1, _TRIAL_TOKENS, self._config.hidden_size, generator=random)
        x, positions = x.to(dtype), torch.arange(_TRIAL_TOKENS)[None]
        with torch.no_grad(), precision("exact"):
            output = type(twin).forward(twin, inputs_embeds=x, use_cache=False, return_dict=True)
            ours = self.run(stretch, twin, x, positions, [Batch(_TRIAL_TOKENS, _TRIAL_TOKENS)])
        self.verdicts.output_type, theirs = type(output), output.last_hidden_state.float()
        # The median, since in 16 bits a row may go to another expert.
        error = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())
        if error <= (_TRIAL_BOUND if dtype.itemsize > 2 else _TRIAL_BOUND_IN_16_BITS):
            return None
        return f"its forward differs from the operators for its family, by {error:.2g} in a trial"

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


class Mark:
    """Holds a model's programs. Copies and pickles get a plain True, and build their own."""

    def __init__(self) -> None:
        self.programs: Programs | None = None
        self.verdicts = Verdicts()
        self._alarms: list[ref[Any]] = []

    def build(self, model: Any) -> Programs:
        self.programs = None  # frees the old weights first
        self.programs = programs = Programs(model, self.verdicts)
        self._alarms = programs.watch.alarms(partial(_drop_programs, ref(self)))
        return programs

    def __reduce__(self) -> tuple[type[bool], tuple[bool]]:
        return bool, (True,)


def _drop_programs(weak_mark: ref[Mark], _: object) -> None:
    """They share the memory of weights that the user has let go of."""
    if (mark := weak_mark()) is not None:
        mark.programs = None


def programs_of(model: Any) -> Programs | None:
    """Those of its present modules and weights, or None if it is not to be fused."""
    state = vars(model)
    if not (mark := state.get(MARK)):
        return None
    if not isinstance(mark, Mark):
        mark = state[MARK] = Mark()
    if (programs := mark.programs) is not None and programs.are_current(model):
        return programs
    del programs
    return mark.build(model)
