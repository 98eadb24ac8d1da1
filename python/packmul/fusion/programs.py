"""The programs of one decoder: one for each layer that can be fused, and one for all of them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from packmul._native import BatchCache, Error, Node, Precision, Program
from packmul.fusion import OUTPUT_FLAGS
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.cache import can_page, can_page_both, cross_pages_of, pages_of
from packmul.fusion.families import FAMILIES, Family, Position
from packmul.fusion.marks import TRIAL_TOKENS, Fusion, Verdicts, difference, fusion_of
from packmul.fusion.seq2seq_families import SEQ2SEQ, Seq2Seq, source_width
from packmul.fusion.source import Source
from packmul.fusion.watch import Watch
from packmul.models.fusing import MARK
from packmul.tensor import PackedTensor

BIAS_OF_UNFUSED = "it takes its bias from the first layer, which is not fused"


class Batch(NamedTuple):
    """Equally long sequences, of which only the last `outputs` tokens get a result."""

    tokens: int
    outputs: int
    cache: Any = None
    mask: NDArray[np.bool_] | None = None
    source: Source | None = None


@dataclass
class Stretch:
    """Consecutive layers as one program. It takes their input, then the tables of positions."""

    program: Program
    #: The heads and the head size of each layer's cache, by the layer's index.
    caches: dict[int, tuple[int, int]]
    rotary_kinds: list[tuple[str, ...]]
    #: The table and the name of each parameter.
    places: list[tuple[dict[str, Tensor], str]]
    classes: list[type[nn.Module]]
    watch: Watch
    #: Whether it starts at the embeddings and ends with the model's result.
    has_ends: bool = False
    #: For each cross-attention: the shape of its cache, and the program that fills that.
    cross_caches: dict[int, tuple[int, int]] = field(default_factory=dict)
    fillers: dict[int, Program] = field(default_factory=dict)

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
        fields = [
            (
                size,
                it.tokens,
                it.outputs,
                self.pages(it.cache, it.source, x, mode),
                it.mask,
                None if it.source is None else it.source.mask,
            )
            for it in batches
        ]
        y = x.new_empty(size, sum(it.outputs for it in batches), width)
        output = native_matrix(y.view(-1, width))
        self.program.run(inputs, fields, output, mode, torch.get_num_threads())
        return y

    def pages(
        self, cache: Any, source: Source | None, x: Tensor, mode: Precision
    ) -> list[BatchCache]:
        """In the order in which the program takes them."""
        if source is None:
            return pages_of(cache, self.caches, x, mode)

        def filled(index: int) -> BatchCache:
            return source.pages(self.fillers[index], self.cross_caches[index], mode)

        own = pages_of(None if cache is None else cache.self_attention_cache, self.caches, x, mode)
        cross = cross_pages_of(cache, self.cross_caches, x, mode, filled)
        return [it for pair in zip(own, cross, strict=True) for it in pair]


class _NoPositions(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros(())


class Programs(Fusion):
    def __init__(self, model: Any, verdicts: Verdicts) -> None:
        super().__init__(model, verdicts)
        self.family = family_of(model)
        self._config = model.config
        self.watch.answer(partial(dict, vars(model.config)))
        self._model = model
        stack = Reader(model, "", self.watch).child(self.family.layers)
        count = self.watch.size(modules_of(stack.module))
        if not self.family.crosses:  # else the setting may be the encoder's
            count = min(count, model.config.num_hidden_layers)
        self._layers = [stack.child(str(index)) for index in range(count)]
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
        del self._layers, self._model

    def are_current(self, model: Any) -> bool:
        return model.config is self._config and super().are_current(model)

    def outcomes(self) -> dict[str, str | None]:
        indices = range(len(self.windows))
        return {f"{self.family.layers}.{index}": self.reasons.get(index) for index in indices}

    def can_page(self, cache: Any, source: Source | None) -> bool:
        if source is None:
            return can_page(cache, self.windows)
        return can_page_both(cache, len(self.windows), source.states)

    def tables(self, stretch: Stretch, model: Any, x: Tensor, positions: Tensor) -> list[Tensor]:
        family = self.family
        is_learnt = stretch.has_ends and family.position_table
        tables = [family.learnt_positions(model, positions)] if is_learnt else []
        for kind in stretch.rotary_kinds:
            tables += halves(family.rotary_tables(model, x, positions, kind))
        return tables

    def _alone(self, layer: Reader, index: int, watch: Watch) -> Stretch:
        check_layer(layer, self._layers, self._config)
        if not getattr(self._config, "is_causal", True):
            raise UnfusableError("it is not causal")
        if self.family.has_bias and 0 in self.reasons:
            raise UnfusableError(BIAS_OF_UNFUSED)
        return self._stretch([index], watch, has_ends=False)

    def _whole(self) -> Stretch | None:
        if self.reasons or not self._layers or any(it.has_hooks() for it in self._layers):
            return None
        try:
            self._stretch([], self.watch, has_ends=True)
        except (UnfusableError, Error):
            return None
        # All that it reads is watched by now.
        return self._stretch(range(len(self._layers)), Watch(), has_ends=True)

    def _stretch(self, indices: Sequence[int], watch: Watch, *, has_ends: bool) -> Stretch:
        family, config, build = self.family, self._config, Builder()
        model, x = Reader(self._model, "", watch), build.operators.input(config.hidden_size)
        x = family.start(build, model, x) if has_ends else x
        rotaries: dict[tuple[str, ...], tuple[Node, ...]] = {}
        caches, cross_caches, fillers = {}, {}, {}
        for index in indices:
            if (kind := family.rotary_kind(config, index)) not in rotaries:
                rotaries[kind] = tuple(map(build.operators.input, family.rotary_widths(config)))
            layer = Reader(self._layers[index].module, "it", watch)
            build.classes.append(type(layer.module))
            position = Position(index, self.windows[index], rotaries[kind], model)
            x = family.layer(build, layer, x, position)
            caches[index] = build.cache_shape
            if isinstance(family, Seq2Seq):
                filler = Builder()
                filler.parameters, filler.classes = build.parameters, build.classes
                fillers[index] = filler.operators.finish(family.fill(filler, layer, config))
                cross_caches[index] = filler.cache_shape
        program = build.operators.finish(family.end(build, model, x) if has_ends else x)
        return Stretch(
            program,
            caches,
            list(rotaries),
            build.parameters,
            build.classes,
            watch,
            has_ends,
            cross_caches,
            fillers,
        )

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
        stretch = self._stretch(indices, Watch(), has_ends=self.whole is not None)
        twin, config = self._with_only(model, indices), self._config
        random = torch.Generator().manual_seed(0)
        # Small, so that what the layers add is most of the result.
        x = 0.02 * torch.randn(1, TRIAL_TOKENS, config.hidden_size, generator=random)
        x, positions = x.to(model.dtype), torch.arange(TRIAL_TOKENS)[None]
        arguments, source = {"inputs_embeds": x, "use_cache": False, "return_dict": True}, None
        if self.family.crosses:
            states = torch.randn(1, TRIAL_TOKENS, source_width(config), generator=random)
            source = Source(states.to(x.dtype), None)
            arguments["encoder_hidden_states"] = source.states
        with torch.no_grad(), precision("exact"):
            output = type(twin).forward(twin, **arguments)
            batch = Batch(TRIAL_TOKENS, TRIAL_TOKENS, source=source)
            ours = stretch.run(x, self.tables(stretch, twin, x, positions), [batch])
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
        children[self.family.layers] = layers
        if self.whole is None:
            children.update(dict.fromkeys(self.family.ends, nn.Identity()))
            if self.family.position_table:
                children[self.family.position_table] = _NoPositions()
        vars(twin).update({"config": config, "training": False, MARK: False})
        return twin


def halves(rotary_tables: Sequence[Tensor]) -> list[Tensor]:
    """Both halves of each are the same."""
    return [it[..., : it.shape[-1] // 2] for it in rotary_tables]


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


def family_of(decoder: Any) -> Family:
    name = type(decoder).__name__
    return FAMILIES.get(name) or SEQ2SEQ[name]


def is_fused_decoder(module: Any) -> bool:
    """The mark is also on encoders, and it stays on a module that gets another class."""
    name = type(module).__name__
    return (name in FAMILIES or name in SEQ2SEQ) and bool(vars(module).get(MARK))


def programs_of(model: Any) -> Programs | None:
    """Those of its present modules and weights, or None if it is not to be fused."""
    return fusion_of(model, Programs) if is_fused_decoder(model) else None
