"""The decoders that attend to an encoder's result, their source, in terms of operators."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from packmul._native import Node
from packmul.fusion.builder import Builder, Reader
from packmul.fusion.encoder_families import ENCODERS, Encoder
from packmul.fusion.families import Family, Position


@dataclass(frozen=True)
class Seq2Seq(Family):
    """A layer is like its encoder's, with a cross-attention before the MLP."""

    like: Encoder

    crosses = True
    takes_positions = False
    cross: ClassVar[str] = "encoder_attn"
    cross_norm: ClassVar[str] = "encoder_attn_layer_norm"
    head_size: ClassVar[str] = "head_dim"

    def layer(self, build: Builder, layer: Reader, x: Node, position: Position) -> Node:
        like = self.like
        norms = like.norms[0], self.cross_norm, like.norms[1]
        names = *like.qkv, self._output(), "relative_attention_bias"
        paths = {f"{holder}.{name}" for holder in (like.attention, self.cross) for name in names}
        build.enter_all_but(layer, {*paths, *norms, *like.mlp, like.factor, like.gate})
        for path, part in zip(norms, (like.attention, self.cross, None), strict=True):
            y = build.norm(layer.at(path), x) if like.norms_first else x
            y = (
                self._attend(build, layer.at(part), y, position)
                if part
                else like.feed_forward(build, layer, y)
            )
            x = build.operators.add(x, y, 1)
            x = x if like.norms_first else build.norm(layer.at(path), x)
        return x

    def fill(self, build: Builder, layer: Reader, config: Any) -> Node:
        """Adds the source to the cache of the layer's cross-attention, and returns the source."""
        it, source = layer.at(self.cross), build.operators.input(source_width(config))
        keys, values = (build.linear(it.at(name), source) for name in self.like.qkv[1:])
        size = it.setting(self.head_size)
        build.operators.append(keys, values, size)
        build.cache_shape = keys.width // size, size
        return source

    def _output(self) -> str:
        return self.like.output.removeprefix(f"{self.like.attention}.")

    def _attend(self, build: Builder, it: Reader, x: Node, position: Position) -> Node:
        is_cross = it.name == self.cross
        if it.setting("is_causal") == is_cross:
            raise it.refusal("is causal" if is_cross else "is not causal")
        if it.setting("layer_idx") != position.layer:
            raise it.refusal("has the cache of a layer in another place")
        size, scale = it.setting(self.head_size), it.setting("scaling")
        queries = build.linear(it.at(self.like.qkv[0]), x)
        if is_cross:
            y = build.operators.cross_attention(queries, queries.width // size, size, scale)
        else:
            keys, values = (build.linear(it.at(name), x) for name in self.like.qkv[1:])
            build.cache_shape = keys.width // size, size
            bias = self.like.bias(build, position.model)
            y = build.operators.attention(queries, keys, values, size, scale, 0, 0, True, bias)
        return build.linear(it.at(self._output()), y)


class Bart(Seq2Seq):
    ends = ("layernorm_embedding",)
    position_table = "embed_positions"
    position_kind: ClassVar[str] = "LearnedPositionalEmbedding"

    def start(self, build: Builder, model: Reader, x: Node) -> Node:
        build.enter(model.child(self.position_table), self.position_kind)
        for rate in "dropout", "layerdrop":
            build.no_dropout(model, rate)
        x, norm = super().start(build, model, x), model.child("layernorm_embedding")
        return x if norm.module is None else build.norm(norm, x)

    def end(self, build: Builder, model: Reader, x: Node) -> Node:
        return x

    def learnt_positions(self, model: Any, positions: Tensor) -> Tensor:
        rows: Tensor = model.embed_positions(positions, position_ids=positions)
        return rows.view(*positions.shape, -1)

    def after_head(self, model: Any, logits: Tensor, rows: int) -> None:
        logits[:rows].add_(model.final_logits_bias)


class Trocr(Bart):
    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        return (y,)


class Whisper(Bart):
    ends = ("layer_norm",)
    position_kind = "WhisperPositionalEmbedding"
    takes_positions = True
    masks_source = False
    head = "proj_out"
    end = Family.end
    after_head = Family.after_head

    def most_positions(self, config: Any) -> int:
        return int(config.max_target_positions)


class T5(Seq2Seq):
    layers = "block"
    ends = "dropout", "final_layer_norm"
    has_bias = True
    cross = "layer.1.EncDecAttention"
    cross_norm = "layer.1.layer_norm"
    head_size = "key_value_proj_dim"

    def start(self, build: Builder, model: Reader, x: Node) -> Node:
        build.skip_dropout(model.child("dropout"))
        return x

    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        return y, arguments[2], None

    def takes(self, x: Tensor, index: int) -> bool:
        return self.like.takes(x, index=index)

    def before_head(self, model: Any, y: Tensor) -> None:
        if model.config.scale_decoder_outputs:
            y.mul_(model.model_dim**-0.5)


def source_width(config: Any) -> int:
    return int(getattr(config, "cross_attention_hidden_size", None) or config.hidden_size)


_T5_MLP = "layer.2.DenseReluDense"

#: By the class of the decoder. `_base/fused_classes.py` lists the same.
SEQ2SEQ = {
    "BartDecoder": Bart(ENCODERS["BartEncoder"]),
    "T5Stack": T5(
        replace(
            ENCODERS["T5Stack"],
            mlp=(f"{_T5_MLP}.wi", f"{_T5_MLP}.act", f"{_T5_MLP}.wo"),
            norms=("layer.0.layer_norm", "layer.2.layer_norm"),
            factor=f"{_T5_MLP}.wi_1",
            gate=f"{_T5_MLP}.wi_0",
        )
    ),
    "TrOCRDecoder": Trocr(ENCODERS["BartEncoder"]),
    "WhisperDecoder": Whisper(ENCODERS["WhisperEncoder"]),
}
