"""The layers that diffusers builds its transformer blocks from, in terms of operators."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packmul._base.internals import modules_of
from packmul._base.precision import current_precision
from packmul._base.tensors import NativeVector, native_matrix, native_vector
from packmul._native import Activation, BatchCache, Node, RotaryPairs
from packmul.fusion.builder import Builder, Reader

_ADAPTIVE_NORMS = "NormZero", "NormZeroSingle", "NormZeroX", "NormContinuous"


class Stage:
    """One of a block's programs: all operators that were added since the last."""

    def __init__(self, build: Builder, output: Node) -> None:
        self.width, self._program = output.width, build.operators.finish(output)

    def run(
        self, x: Tensor, y: Tensor | None, caches: list[BatchCache], tables: Sequence[Tensor] = ()
    ) -> None:
        """x and y are batches of sequences. Without y it only fills the caches."""
        size, tokens, _ = x.shape
        y = x.new_empty(size, 0, self.width) if y is None else y
        inputs = x.flatten(0, 1).contiguous(), *tables
        self._program.run(
            list(map(native_matrix, inputs)),
            [(size, tokens, y.shape[1], caches, None, None)],
            native_matrix(y.view(-1, self.width)),
            current_precision(),
            torch.get_num_threads(),
        )


class Modulation:
    """An adaptive norm, which makes a shift, a scale and a gate for each branch of a block.

    Programs read one sample's in place, as they would a norm's weights.
    """

    def __init__(self, build: Builder, it: Reader) -> None:
        refuse_children(build.enter(it, *_ADAPTIVE_NORMS), "emb")
        self._has_gates = not it.kind.endswith("Continuous")
        (self.width,) = build.enter(it.at("norm"), "LayerNorm").setting("normalized_shape")
        x = input_of(build, it.at("linear"))
        self.embedding_width = x.width
        x = build.operators.activate(x, build.activation(it.at("silu")), None)
        self._stage = Stage(build, build.linear(it.at("linear"), x))
        #: No tensor, since one that is made in inference mode cannot be written outside it.
        self.values = np.zeros(self._stage.width, np.float32)

    def of_samples(self, embeddings: Tensor) -> Tensor:
        """A row of `values` for each."""
        y = embeddings.new_empty(1, len(embeddings), len(self.values), dtype=torch.float32)
        self._stage.run(embeddings[None], y, [])
        return y[0]

    def norm(self, build: Builder, it: Reader, x: Node, branch: int) -> Node:
        if build.vector(build.enter(it, "LayerNorm"), "weight") is not None:
            raise it.refusal("has weights besides its modulation")
        shift, scale = (3 * branch, 3 * branch + 1) if self._has_gates else (1, 0)
        epsilon = it.setting("eps")
        return build.operators.norm(x, self._part(scale), epsilon, 1, True, self._part(shift))

    def add_gated(self, build: Builder, x: Node, y: Node, branch: int) -> Node:
        gated = build.operators.scale_columns(y, self._part(3 * branch + 2))
        return build.operators.add(x, gated, 1)

    def _part(self, index: int) -> NativeVector:
        return native_vector(torch.from_numpy(self.values.reshape(-1, self.width)[index]))


class Attention:
    """The projections for one stream. Those of the text in joint attention are called added."""

    def __init__(self, build: Builder, it: Reader, processor: str, *, added: bool = False) -> None:
        self._build, self._it, self._added = build, build.enter(it, "Attention"), added
        _check_processor(it, processor)
        refuse_children(it, "spatial_norm", "group_norm", "norm_cross")
        if it.setting("fused_projections"):
            raise it.refusal("has fused its projections")
        if it.setting("residual_connection") or it.setting("rescale_output_factor") not in (
            None,
            1,
        ):
            raise it.refusal("has a residual connection or a factor of its own")
        self._has_rotary = it.kind == "FluxAttention"
        self._heads = it.setting("heads")
        self._size = it.setting("head_dim") or it.setting("inner_dim") // self._heads

    def append(self, x: Node) -> Stage:
        """Ends a program that puts x's keys and values into a cache."""
        keys = self._project("k", x)
        self._build.operators.append(keys, self._project("v", x), self._size)
        self._build.cache_shape = self._heads, self._size
        return Stage(self._build, keys)

    def to_cache(self, x: Node) -> Node:
        queries = self._project("q", x)
        return self._build.operators.cross_attention(queries, self._heads, self._size, None)

    def to_itself(self, x: Node) -> Node:
        queries, keys, values = (self._project(part, x) for part in "qkv")
        size, operators = self._size, self._build.operators
        return operators.attention(queries, keys, values, size, size**-0.5, 0, 0, False, None)

    def output(self, x: Node) -> Node:
        if self._added:
            return self._build.linear(self._it.at("to_add_out"), x)
        self._build.skip_dropout(self._it.at("to_out.1"))
        return self._build.linear(self._it.at("to_out.0"), x)

    def _project(self, part: str, x: Node) -> Node:
        build, it = self._build, self._it
        x = build.linear(it.at(f"add_{part}_proj" if self._added else f"to_{part}"), x)
        if part == "v":
            return x
        if norm := it.optional(f"norm_added_{part}" if self._added else f"norm_{part}"):
            x = build.norm(norm, x)
        if not self._has_rotary:
            return x
        cosines, sines = (build.operators.input(self._size // 2) for _ in range(2))
        return build.operators.rotary(x, self._size, cosines, sines, RotaryPairs.neighbours)


def feed_forward(build: Builder, it: Reader, x: Node) -> Node:
    layers = modules_of(build.enter(it, "FeedForward").at("net").module)
    it.watch.size(layers)
    for layer in (it.at(f"net.{name}") for name in layers):
        if layer.kind == "GEGLU":
            projection = build.enter(layer, "GEGLU").at("proj")
            factor, gate = (build.linear(projection, x, part, 2) for part in range(2))
            x = build.operators.activate(gate, Activation.gelu, factor)
        elif layer.kind == "GELU":
            x = build.linear(layer.at("proj"), x)
            x = build.operators.activate(x, build.activation(layer), None)
        elif layer.kind == "Dropout":
            build.skip_dropout(layer)
        else:
            x = build.linear(layer, x)
    return x


def input_of(build: Builder, linear: Reader) -> Node:
    if (width := linear.setting("in_features")) is None:
        raise linear.refusal(f"is a {linear.kind}, for which there is no operator")
    return build.operators.input(width)


def refuse_children(it: Reader, *names: str) -> None:
    for name in names:
        if it.optional(name):
            raise it.refusal(f"has a {name}, for which there is no operator")


def _check_processor(it: Reader, name: str) -> None:
    it.setting("processor")  # one with weights is a child, and takes the place of this
    kind = type(processor := it.module.processor)
    home = getattr(it.watch.attribute(kind, "__call__"), "__globals__", {}).get("__name__", "")
    if kind.__name__ != name:
        raise it.refusal(f"has the processor {kind.__name__}")
    if not home.startswith("diffusers."):
        raise it.refusal("has a processor whose code has been replaced")
    if not hasattr(processor, "_attention_backend"):
        return
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    backend = it.watch.attribute(processor, "_attention_backend")
    backend = backend or it.watch.attribute(_AttentionBackendRegistry, "_active_backend")
    if backend != "native":
        raise it.refusal(f"has the attention backend {getattr(backend, 'value', backend)}")
    if it.watch.attribute(processor, "_parallel_config") is not None:
        raise it.refusal("shares its tokens with other processes")
