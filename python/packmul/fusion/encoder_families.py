"""Each family of encoders in terms of operators. A trial checks these against the modules."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from packmul._base.tensors import NativeMatrix
from packmul._native import Node
from packmul.fusion.builder import Builder, Reader

#: A table with a row for each bucket, and the bucket of each distance.
RelativeBias = tuple[NativeMatrix, list[int]]


@dataclass(frozen=True)
class Encoder:
    """Where a layer has its modules. They are paths from the layer, but `layers` from the model."""

    layers: str
    attention: str
    #: Within `attention`.
    qkv: tuple[str, str, str]
    output: str
    #: The up projection, the activation and the down projection.
    mlp: tuple[str, str, str]
    #: Of the attention, then of the MLP.
    norms: tuple[str, str]
    norms_first: bool = False
    #: A gate's factor, in the layers that have it. The first of `mlp` is then `gate`.
    factor: str = ""
    gate: str = ""
    layer_scales: tuple[str, ...] = ()
    #: Whether the first layer computes a bias for the scores, and hands it on to the others.
    hands_on_bias: ClassVar[bool] = False

    def layer(self, build: Builder, layer: Reader, x: Node, model: Reader) -> Node:
        paths = {f"{self.attention}.{it}" for it in (*self.qkv, "relative_attention_bias")}
        paths |= {self.output, self.factor, self.gate, *self.mlp, *self.norms, *self.layer_scales}
        build.enter_all_but(layer, paths)
        for index, path in enumerate(self.norms):
            y = build.norm(layer.at(path), x) if self.norms_first else x
            y = (
                self.feed_forward(build, layer, y)
                if index
                else self._attend(build, layer, y, model)
            )
            if self.layer_scales:
                scale = build.enter(layer.at(self.layer_scales[index]), "LayerScale")
                y = build.scale_columns(scale, "lambda1", y)
            x = build.operators.add(x, y, 1)
            x = x if self.norms_first else build.norm(layer.at(path), x)
        return x

    def bias(self, build: Builder, model: Reader) -> RelativeBias | None:
        return None

    def forward(self, model: Any, layer: Any, x: Tensor) -> Any:
        """Calls a layer as the model would, without a mask."""
        return layer(x, None)

    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        """What a layer returns."""
        return y

    def takes(self, x: Tensor, *, index: int | None) -> bool:
        """Whether the program of that layer, or of all, can stand for it."""
        return True

    def may_skip_padding(self, config: Any) -> bool:
        return True

    def _attend(self, build: Builder, layer: Reader, x: Node, model: Reader) -> Node:
        it = layer.at(self.attention)
        if it.setting("is_causal") or it.setting("is_decoder"):
            raise it.refusal("is a decoder's")
        size = next(filter(None, map(it.setting, _HEAD_SIZES)), 0)
        queries, keys, values = (build.linear(it.at(name), x) for name in self.qkv)
        scale, bias = it.setting("scaling") or size**-0.5, self.bias(build, model)
        y = build.operators.attention(queries, keys, values, size, scale, 0, 0, False, bias)
        return build.linear(layer.at(self.output), y)

    def feed_forward(self, build: Builder, layer: Reader, x: Node) -> Node:
        up, activation, down = self.mlp
        holder, _, name = self.factor.rpartition(".")
        is_gated = bool(name) and layer.at(holder).has(name)
        y = build.linear(layer.at(self.gate if is_gated else up), x)
        factor = build.linear(layer.at(self.factor), x) if is_gated else None
        y = build.operators.activate(y, build.activation(layer.at(activation)), factor)
        return build.linear(layer.at(down), y)


class Mpnet(Encoder):
    def bias(self, build: Builder, model: Reader) -> RelativeBias:
        encoder = model.child("encoder")
        module: Any = encoder.module
        buckets = module.relative_position_bucket(_distances(128))
        return build.table(encoder.at("relative_attention_bias")), buckets.tolist()

    def forward(self, model: Any, layer: Any, x: Tensor) -> Any:
        return layer(x, None, model.encoder.compute_position_bias(x))

    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        return (y,)


class T5(Encoder):
    hands_on_bias = True

    def bias(self, build: Builder, model: Reader) -> RelativeBias:
        it = model.at(f"block.0.{self.attention}")
        count, reach = (
            it.setting(f"relative_attention_{name}") for name in ("num_buckets", "max_distance")
        )
        is_bidirectional = not it.setting("is_decoder")
        module: Any = it.module
        buckets = module._relative_position_bucket(
            _distances(reach), is_bidirectional, count, reach
        )
        return build.table(it.at("relative_attention_bias")), buckets.tolist()

    def forward(self, model: Any, layer: Any, x: Tensor) -> Any:
        first = model.block[0].get_submodule(self.attention)
        return layer(x, None, first.compute_bias(x.shape[1], x.shape[1]))

    def result(self, y: Tensor, arguments: tuple[Any, ...]) -> Any:
        return y, arguments[2], None

    def takes(self, x: Tensor, *, index: int | None) -> bool:
        """In PyTorch, later layers need the bias from the first. And float16 would overflow."""
        return index != 0 and x.dtype != torch.float16

    def may_skip_padding(self, config: Any) -> bool:
        """Its pads' results are far from alike, and image models such as IF attend to them."""
        return bool(config.is_encoder_decoder)


def _distances(reach: int) -> Tensor:
    return torch.arange(-reach, reach + 1, device="cpu")


_HEAD_SIZES = "head_dim", "attention_head_size", "key_value_proj_dim"
_PROJECTIONS = "q_proj", "k_proj", "v_proj"
_BERT = Encoder(
    layers="encoder.layer",
    attention="attention.self",
    qkv=("query", "key", "value"),
    output="attention.output.dense",
    mlp=("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
)
_VIT = Encoder(
    layers="layers",
    attention="attention",
    qkv=_PROJECTIONS,
    output="attention.o_proj",
    mlp=("mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
    norms=("layernorm_before", "layernorm_after"),
    norms_first=True,
)
_BART = Encoder(
    layers="layers",
    attention="self_attn",
    qkv=_PROJECTIONS,
    output="self_attn.out_proj",
    mlp=("fc1", "activation_fn", "fc2"),
    norms=("self_attn_layer_norm", "final_layer_norm"),
)
_WAV2VEC2 = Encoder(
    layers="layers",
    attention="attention",
    qkv=_PROJECTIONS,
    output="attention.out_proj",
    mlp=(
        "feed_forward.intermediate_dense",
        "feed_forward.intermediate_act_fn",
        "feed_forward.output_dense",
    ),
    norms=("layer_norm", "final_layer_norm"),
)
_T5_MLP = "layer.1.DenseReluDense"

#: By the class that runs the layers. `_base/fused_classes.py` lists the same.
ENCODERS = {
    "BartEncoder": _BART,
    "BertModel": _BERT,
    "CamembertModel": _BERT,
    "DeiTModel": _VIT,
    "Dinov2Encoder": replace(
        _VIT,
        layers="layer",
        norms=("norm1", "norm2"),
        layer_scales=("layer_scale1", "layer_scale2"),
    ),
    "DistilBertModel": Encoder(
        layers="transformer.layer",
        attention="attention",
        qkv=("q_lin", "k_lin", "v_lin"),
        output="attention.out_lin",
        mlp=("ffn.lin1", "ffn.activation", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
    "ElectraModel": _BERT,
    "HubertEncoder": _WAV2VEC2,
    "MPNetModel": Mpnet(
        layers=_BERT.layers,
        attention="attention.attn",
        qkv=("q", "k", "v"),
        output="attention.attn.o",
        mlp=_BERT.mlp,
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
    "RobertaModel": _BERT,
    "T5Stack": T5(
        layers="block",
        attention="layer.0.SelfAttention",
        qkv=("q", "k", "v"),
        output="layer.0.SelfAttention.o",
        mlp=(f"{_T5_MLP}.wi", f"{_T5_MLP}.act", f"{_T5_MLP}.wo"),
        norms=("layer.0.layer_norm", "layer.1.layer_norm"),
        norms_first=True,
        factor=f"{_T5_MLP}.wi_1",
        gate=f"{_T5_MLP}.wi_0",
    ),
    "ViTModel": _VIT,
    "Wav2Vec2Encoder": _WAV2VEC2,
    "WhisperEncoder": replace(_BART, norms_first=True),
    "XLMRobertaModel": _BERT,
}
