"""The transformer blocks of diffusers: those of Stable Diffusion's UNets, of Flux and of SD3."""

from collections.abc import Sequence
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul._base.precision import current_precision
from packmul._base.tensors import DTYPES, is_plain
from packmul._native import BatchCache
from packmul.fusion.blocks import Block
from packmul.fusion.builder import Builder, Reader
from packmul.fusion.diffusion_layers import (
    Attention,
    Modulation,
    Stage,
    feed_forward,
    input_of,
    refuse_children,
)
from packmul.fusion.marks import TRIAL_TOKENS
from packmul.tensor import PackedTensor

_IMAGE, _TEXT, _ROTARY = "hidden_states", "encoder_hidden_states", "image_rotary_emb"


class TransformerBlock(Block):
    #: The class of the attention processor that the programs stand for.
    processor: str
    #: The dimensions and the width of each argument that the programs take.
    inputs: dict[str, tuple[int, int]]
    #: The other arguments that a call may give.
    others: tuple[str, ...] = ()
    cache_shape: tuple[int, int]

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        dtype = next(it.dtype for it in module.parameters() if isinstance(it, PackedTensor))
        arguments = {}
        for name, (dimensions, width) in self.inputs.items():
            shape = (1, TRIAL_TOKENS, width) if dimensions == 3 else (1, width)
            arguments[name] = torch.randn(shape, generator=random, device="cpu").to(dtype)
        arguments[_IMAGE] *= 0.02  # so that what the block adds is most of the result
        return arguments

    def takes(self, arguments: dict[str, Any]) -> bool:
        """Not with a mask or options for the processor, nor what PyTorch broadcasts or refuses."""
        for name, it in arguments.items():
            is_empty = it is None or (isinstance(it, dict) and not it)
            if not (is_empty or name in self.inputs or name in self.others):
                return False
        tensors: list[Any] = [arguments.get(name) for name in self.inputs]
        return (
            all(map(_is_readable, tensors))
            and [(it.ndim, *it.shape[-1:]) for it in tensors] == list(self.inputs.values())
            and len({(len(it), it.dtype) for it in tensors}) == 1
            and not self.needs_gradients(*tensors)
        )

    def new_caches(self, samples: int) -> list[BatchCache]:
        return [BatchCache(samples, *self.cache_shape, current_precision())]


class BasicBlock(TransformerBlock):
    processor = "AttnProcessor2_0"
    others = "timestep", "class_labels", "added_cond_kwargs"  # only adaptive norms read them

    def describe(self, build: Builder, it: Reader) -> None:
        if (kind := it.setting("norm_type")) != "layer_norm":
            raise it.refusal(f"has norms of the type {kind}")
        if it.setting("only_cross_attention") or it.setting("double_self_attention"):
            raise it.refusal("attends only to the text, or twice to the image")
        _refuse_chunks(it)
        refuse_children(it, "pos_embed")
        first = Attention(build, it.at("attn1"), self.processor)
        second = Attention(build, it.at("attn2"), self.processor) if it.optional("attn2") else None
        self._text, self.inputs = None, {}
        if second:
            text = input_of(build, it.at("attn2.to_k"))
            self._text, self.cache_shape = second.append(text), build.cache_shape
            self.inputs[_TEXT] = 3, text.width
        x, add = input_of(build, it.at("attn1.to_q")), build.operators.add
        x = add(x, first.output(first.to_itself(build.norm(it.at("norm1"), x))), 1)
        if second:
            x = add(x, second.output(second.to_cache(build.norm(it.at("norm2"), x))), 1)
        x = add(x, feed_forward(build, it.at("ff"), build.norm(it.at("norm3"), x)), 1)
        self._image, self.inputs[_IMAGE] = Stage(build, x), (3, x.width)

    def run(self, module: Any, arguments: dict[str, Any]) -> Tensor | None:
        if not self.takes(arguments):
            return None
        x: Tensor = arguments[_IMAGE]
        y, caches = x.new_empty(x.shape), []
        if self._text is not None:
            self._text.run(arguments[_TEXT], None, caches := self.new_caches(len(x)))
        self._image.run(x, y, caches)
        return y


class Stream(NamedTuple):
    """The programs for the text's or the image's tokens, which all attend to each other."""

    modulation: Modulation
    #: It puts their keys and values into the cache. All streams do so before any goes on.
    first: Stage
    rest: Stage | None


class JointBlock(TransformerBlock):
    """It takes one sample at a time, since each has a modulation of its own."""

    def describe(self, build: Builder, it: Reader) -> None:
        self._lock = RLock()  # for the modulations' values
        self._streams = self.streams(build, it)
        modulation, self.cache_shape = self._streams[0].modulation, build.cache_shape
        self.inputs = dict.fromkeys((_TEXT, _IMAGE), (3, modulation.width))
        self.inputs["temb"] = 2, modulation.embedding_width

    def streams(self, build: Builder, it: Reader) -> list[Stream]:
        return [self._stream(build, it, "_context"), self._stream(build, it, "")]

    def run_streams(
        self, xs: Sequence[Tensor], embeddings: Tensor, tables: Sequence[Tensor] = ()
    ) -> tuple[Any, ...]:
        """The tables have a row for each token of one stream after another."""
        streams, lengths = self._streams, [x.shape[1] for x in xs]
        parts = [table.split(lengths) for table in tables]
        own_tables = [[it[index] for it in parts] for index in range(len(xs))]
        values = [it.modulation.of_samples(embeddings).numpy() for it in streams]
        ys = [x.new_empty(x.shape) if it.rest else None for it, x in zip(streams, xs, strict=True)]
        with self._lock:
            for index in range(len(embeddings)):
                sample, caches = slice(index, index + 1), self.new_caches(1)
                for it, x, own, rows in zip(streams, xs, own_tables, values, strict=True):
                    it.modulation.values[:] = rows[index]
                    it.first.run(x[sample], None, caches, own)
                for it, x, own, y in zip(streams, xs, own_tables, ys, strict=True):
                    if it.rest is not None and y is not None:
                        it.rest.run(x[sample], y[sample], caches, own)
        return tuple(ys)

    def _stream(self, build: Builder, it: Reader, suffix: str) -> Stream:
        modulation, norm = Modulation(build, it.at(f"norm1{suffix}")), it.at(f"norm1{suffix}.norm")
        attention = Attention(build, it.at("attn"), self.processor, added=bool(suffix))
        x = build.operators.input(modulation.width)
        first = attention.append(modulation.norm(build, norm, x, 0))
        if suffix and it.setting("context_pre_only"):
            return Stream(modulation, first, None)
        x = given = build.operators.input(modulation.width)
        y = attention.to_cache(modulation.norm(build, norm, x, 0))
        x = modulation.add_gated(build, x, attention.output(y), 0)
        if not suffix and it.setting("use_dual_attention"):
            second = Attention(build, it.at("attn2"), self.processor)
            y = second.to_itself(modulation.norm(build, norm, given, 2))
            x = modulation.add_gated(build, x, second.output(y), 2)
        y = modulation.norm(build, it.at(f"norm2{suffix}"), x, 1)
        x = modulation.add_gated(build, x, feed_forward(build, it.at(f"ff{suffix}"), y), 1)
        return Stream(modulation, first, Stage(build, x))


class Sd3Block(JointBlock):
    processor = "JointAttnProcessor2_0"

    def streams(self, build: Builder, it: Reader) -> list[Stream]:
        _refuse_chunks(it)
        return super().streams(build, it)

    def run(self, module: Any, arguments: dict[str, Any]) -> tuple[Any, ...] | None:
        if not self.takes(arguments):
            return None
        return self.run_streams([arguments[_TEXT], arguments[_IMAGE]], arguments["temb"])


class FluxBlock(JointBlock):
    processor = "FluxAttnProcessor"
    others = (_ROTARY,)

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        shape = 2 * TRIAL_TOKENS, self.cache_shape[1] // 2
        angles = torch.randn(shape, generator=random, device="cpu").repeat_interleave(2, 1)
        return super().example(module, random) | {_ROTARY: (angles.cos(), angles.sin())}

    def run(self, module: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        if not self.takes(arguments):
            return None
        text, image, tables = arguments[_TEXT], arguments[_IMAGE], arguments.get(_ROTARY)
        shape = text.shape[1] + image.shape[1], self.cache_shape[1]
        if not isinstance(tables, tuple | list) or len(tables) != 2:
            return None
        for it in tables:  # the operator takes one angle for both values of a pair
            if not (_is_readable(it) and it.shape == shape and it[:, ::2].equal(it[:, 1::2])):
                return None
        if self.needs_gradients(*tables):
            return None
        return self.results(text, image, arguments["temb"], [it[:, ::2] for it in tables])

    def results(
        self, text: Tensor, image: Tensor, embeddings: Tensor, tables: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        text, image = self.run_streams([text, image], embeddings, tables)
        return _clipped(text), image


class FluxSingleBlock(FluxBlock):
    def streams(self, build: Builder, it: Reader) -> list[Stream]:
        modulation, norm = Modulation(build, it.at("norm")), it.at("norm.norm")
        attention, operators = Attention(build, it.at("attn"), self.processor), build.operators
        first = attention.append(modulation.norm(build, norm, operators.input(modulation.width), 0))
        x = operators.input(modulation.width)
        y = modulation.norm(build, norm, x, 0)
        attended, hidden = attention.to_cache(y), build.linear(it.at("proj_mlp"), y)
        hidden = operators.activate(hidden, build.activation(it.at("act_mlp")), None)
        y = build.linear(it.at("proj_out"), operators.concatenate(attended, hidden))
        return [Stream(modulation, first, Stage(build, modulation.add_gated(build, x, y, 0)))]

    def results(
        self, text: Tensor, image: Tensor, embeddings: Tensor, tables: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        (y,) = map(_clipped, self.run_streams([torch.cat([text, image], 1)], embeddings, tables))
        return y[:, : text.shape[1]], y[:, text.shape[1] :]


def _refuse_chunks(it: Reader) -> None:
    if it.setting("_chunk_size") is not None:
        raise it.refusal("runs its feed-forward in chunks")


def _is_readable(it: object) -> bool:
    return isinstance(it, Tensor) and is_plain(it) and it.dtype in DTYPES and it.numel() > 0


def _clipped(y: Tensor) -> Tensor:
    """As Flux does, since its values outgrow float16."""
    limit = torch.finfo(torch.float16).max
    return y.clip_(-limit, limit) if y.dtype == torch.float16 else y
