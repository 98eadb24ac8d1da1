"""Each family of decoders in terms of operators. A trial checks these against the modules."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from packmul._base.internals import modules_of
from packmul._native import Activation, Node, RotaryPairs
from packmul.fusion.builder import Builder, Reader

_SLIDING = "sliding_attention"
#: Base models that also hold an encoder or a vision tower, with their name for the decoder.
_DECODERS_WITHIN = {
    "BartModel": "decoder",
    "Gemma3Model": "language_model",
    "WhisperModel": "decoder",
}


@dataclass(frozen=True)
class Position:
    """What a layer's attention knows of where a token is."""

    layer: int
    window: int
    #: Cosines and sines, unless the family has no rotary embedding.
    rotary: tuple[Node, ...]
    #: The decoder, in which T5 keeps the bias of all layers.
    model: Reader


class Family(ABC):
    """The names are of the decoder's children, but `head` is in the model around it."""

    layers: ClassVar[str] = "layers"
    #: What runs before the first layer or after the last, with the final norm at the end.
    ends: ClassVar[tuple[str, ...]] = ("norm",)
    #: The embedding of positions, if they are learnt.
    position_table: ClassVar[str] = ""
    head: ClassVar[str] = "lm_head"
    #: Whether `position_ids` mean anything to it.
    takes_positions: ClassVar[bool] = True
    #: Whether the first layer computes a bias for the scores, and hands it on to the others.
    has_bias: ClassVar[bool] = False
    #: Whether it also attends to an encoder's result, and whether it then heeds that one's mask.
    crosses: ClassVar[bool] = False
    masks_source: ClassVar[bool] = True

    @abstractmethod
    def layer(self, build: Builder, layer: Reader, x: Node, position: Position) -> Node: ...

    def start(self, build: Builder, model: Reader, x: Node) -> Node:
        """From the embeddings to the first layer's input."""
        if not self.position_table:
            return x
        return build.operators.add(x, build.operators.input(x.width), 1)

    def end(self, build: Builder, model: Reader, x: Node) -> Node:
        return build.norm(model.child(self.ends[-1]), x)

    def window(self, config: Any, index: int) -> int:
        return 0

    def most_positions(self, config: Any) -> int:
        return int(getattr(config, "max_position_embeddings", sys.maxsize))

    def learnt_positions(self, model: Any, positions: Tensor) -> Tensor:
        rows: Tensor = getattr(model, self.position_table)(positions)
        return rows

    def rotary_kind(self, config: Any, index: int) -> tuple[str, ...]:
        """The last arguments of the rotary embedding."""
        return ()

    def rotary_widths(self, config: Any) -> tuple[int, ...]:
        return ()

    def rotary_tables(
        self, model: Any, x: Tensor, positions: Tensor, kind: tuple[str, ...]
    ) -> tuple[Tensor, ...]:
        return ()

    def takes(self, x: Tensor, index: int) -> bool:
        """Whether that layer's own program can stand for it."""
        return True

    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        """What a layer returns."""
        return y

    def before_head(self, model: Any, y: Tensor) -> None:  # noqa: B027
        """Does in place what the model with a head does, and so does `after_head`."""

    def after_head(self, model: Any, logits: Tensor, rows: int) -> None:  # noqa: B027
        pass


@dataclass(frozen=True)
class Llama(Family):
    """Also its relatives, which add modules to its layers."""

    #: In which layers `sliding_window` holds.
    slides: Literal["never", "always", "by type"] = "never"
    norm_offset: float = 0
    #: Whether each of the `layer_types` has a rotary embedding of its own.
    rotates_by_layer_type: bool = False
    #: Whether the model with a head applies `final_logit_softcapping`.
    caps_logits: bool = False

    def end(self, build: Builder, model: Reader, x: Node) -> Node:
        return build.norm(model.child("norm"), x, self.norm_offset)

    def window(self, config: Any, index: int) -> int:
        is_named = self.slides == "by type" and config.layer_types[index] == _SLIDING
        return (config.sliding_window or 0) if is_named or self.slides == "always" else 0

    def rotary_kind(self, config: Any, index: int) -> tuple[str, ...]:
        return (config.layer_types[index],) if self.rotates_by_layer_type else ()

    def rotary_widths(self, config: Any) -> tuple[int, ...]:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return size // 2, size // 2

    def rotary_tables(
        self, model: Any, x: Tensor, positions: Tensor, kind: tuple[str, ...]
    ) -> tuple[Tensor, ...]:
        tables: tuple[Tensor, ...] = model.rotary_emb(x, positions, *kind)
        return tables

    def after_head(self, model: Any, logits: Tensor, rows: int) -> None:
        # A multimodal model's own configuration has no cap, and it applies none.
        if self.caps_logits and (cap := vars(model.config).get("final_logit_softcapping")):
            logits[:rows].div_(cap).tanh_().mul_(cap)

    def layer(self, build: Builder, layer: Reader, x: Node, position: Position) -> Node:
        def norm(name: str, x: Node) -> Node:
            return build.norm(layer.child(name), x, self.norm_offset)

        attention = build.enter(layer.child("self_attn"), "Attention")
        y = self._attention(build, attention, norm("input_layernorm", x), position)
        if not layer.has("pre_feedforward_layernorm"):
            x = build.operators.add(x, y, 1)
            y = _feed_forward(build, layer.child("mlp"), norm("post_attention_layernorm", x))
            return build.operators.add(x, y, 1)
        x = build.operators.add(x, norm("post_attention_layernorm", y), 1)
        y = _feed_forward(build, layer.child("mlp"), norm("pre_feedforward_layernorm", x))
        return build.operators.add(x, norm("post_feedforward_layernorm", y), 1)

    def _attention(self, build: Builder, it: Reader, x: Node, position: Position) -> Node:
        def turned(name: str, heads: Node) -> Node:
            if it.has(name):
                heads = build.norm(it.child(name), heads, self.norm_offset)
            cosines, sines = position.rotary
            size = it.setting("head_dim")
            return build.operators.rotary(heads, size, cosines, sines, RotaryPairs.halves)

        build.no_dropout(it, "attention_dropout")
        queries, keys, values = (build.linear(it.child(f"{name}_proj"), x) for name in "qkv")
        cap = self.soft_cap(it)
        y = _attend(
            build, it, turned("q_norm", queries), turned("k_norm", keys), values, position, cap
        )
        return build.linear(it.child("o_proj"), y)

    def soft_cap(self, attention: Reader) -> float:
        return 0


class Gemma2(Llama):
    def soft_cap(self, attention: Reader) -> float:
        return attention.setting("attn_logit_softcapping") or 0


class Gpt2(Family):
    layers = "h"
    ends = "drop", "ln_f"
    position_table = "wpe"

    def start(self, build: Builder, model: Reader, x: Node) -> Node:
        build.skip_dropout(model.child("drop"))
        return super().start(build, model, x)

    def layer(self, build: Builder, layer: Reader, x: Node, position: Position) -> Node:
        if layer.has("crossattention"):
            raise layer.refusal("has cross-attention")
        attention = build.enter(layer.child("attn"), "Attention")
        mlp = build.enter(layer.child("mlp"), "MLP")
        for it in attention.child("attn_dropout"), attention.child("resid_dropout"):
            build.skip_dropout(it)
        build.skip_dropout(mlp.child("dropout"))
        y = build.norm(layer.child("ln_1"), x)
        queries, keys, values = (build.linear(attention.child("c_attn"), y, i, 3) for i in range(3))
        y = _attend(build, attention, queries, keys, values, position, 0)
        x = build.operators.add(x, build.linear(attention.child("c_proj"), y), 1)
        y = build.linear(mlp.child("c_fc"), build.norm(layer.child("ln_2"), x))
        y = build.operators.activate(y, build.activation(mlp.child("act")), None)
        return build.operators.add(x, build.linear(mlp.child("c_proj"), y), 1)


def path_to_decoder(model: Any) -> list[Any]:
    """The modules that a model with a head calls on the way to its decoder, which comes last."""
    base: Any = modules_of(model).get(getattr(model, "base_model_prefix", ""))
    if type(model).__name__ == "T5ForConditionalGeneration":
        return [modules_of(model).get("decoder")]
    inner = _DECODERS_WITHIN.get(type(base).__name__)
    return [base] if inner is None else [base, modules_of(base).get(inner)]


def decoder_of(model: Any) -> Any:
    """Of a model with a head, and else None."""
    return path_to_decoder(model)[-1]


def has_fixed_frequencies(decoder: Any) -> bool:
    """Other rotary embeddings turn a token by how far the call's last one is."""
    kind = getattr(getattr(decoder, "rotary_emb", None), "rope_type", "default")
    kinds = set(kind.values()) if isinstance(kind, dict) else {kind}
    return kinds <= {"default", "linear", "llama3", "yarn"}


def _attend(
    build: Builder, it: Reader, queries: Node, keys: Node, values: Node, at: Position, cap: float
) -> Node:
    if not it.setting("is_causal"):
        raise it.refusal("is not causal")
    if it.setting("layer_idx") != at.layer:
        raise it.refusal("has the cache of a layer in another place")
    size, scale = it.setting("head_dim"), it.setting("scaling")
    build.cache_shape = keys.width // size, size
    return build.operators.attention(queries, keys, values, size, scale, at.window, cap, True, None)


def _feed_forward(build: Builder, it: Reader, x: Node) -> Node:
    if build.enter(it, "MLP", "SparseMoeBlock").kind.endswith("MLP"):
        gate, up = (build.linear(it.child(name), x) for name in ("gate_proj", "up_proj"))
        y = build.operators.activate(gate, build.activation(it.child("act_fn")), up)
        return build.linear(it.child("down_proj"), y)
    build.no_dropout(it, "jitter_noise")
    router = build.enter(it.child("gate"), "TopKRouter")
    experts = build.enter(it.child("experts"), "Experts")
    y = build.operators.mixture(
        x,
        build.product(router, x),
        build.stack(experts, "gate_up_proj"),
        build.stack(experts, "down_proj"),
        router.setting("top_k"),
        router.setting("norm_topk_prob") in (None, True),
        build.activation(experts.child("act_fn")),
    )
    if not it.has("shared_expert"):
        return y
    shared = _feed_forward(build, it.child("shared_expert"), x)
    share = build.linear(it.child("shared_expert_gate"), x)
    share = build.operators.activate(share, Activation.sigmoid, None)
    return build.operators.add(y, build.operators.scale_rows(shared, share), 1)


#: By the class of the model without its head. `_base/fused_classes.py` lists the same.
FAMILIES: dict[str, Family] = {
    "LlamaModel": Llama(),
    "MistralModel": Llama("always"),
    "MixtralModel": Llama("always"),
    "Qwen2Model": Llama("by type"),
    "Qwen2MoeModel": Llama("by type"),
    "Qwen3Model": Llama("by type"),
    "Qwen3MoeModel": Llama("always"),
    "GemmaModel": Llama(norm_offset=1),
    "Gemma2Model": Gemma2("by type", norm_offset=1, caps_logits=True),
    "Gemma3TextModel": Llama(
        "by type", norm_offset=1, rotates_by_layer_type=True, caps_logits=True
    ),
    "GPT2Model": Gpt2(),
}
