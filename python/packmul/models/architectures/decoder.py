"""What the families with rotary embeddings, RMS norms and gated MLPs share."""

from __future__ import annotations

from typing import Any

from packmul.models.architectures.base import Architecture, Description, Settings, require
from packmul.models.hub import MOST_EXPERTS
from packmul.models.language import rope
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import RMS_EPSILON

_LARGEST_HEAD = 1 << 16
_HEAD_SIZE_KEYS = "attention.key_length", "attention.value_length", "rope.dimension_count"
_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    RMS_EPSILON: "rms_norm_eps",
}


class Decoder(Architecture):
    keys = _KEYS
    needed = (*Architecture.needed, "feed_forward_length")
    applies_tensor_scales = True
    is_pre_norm = True
    activations: tuple[str, ...] = ("silu",)

    def read(self, hparams: Hyperparameters) -> Settings:
        settings = super().read(hparams)
        heads = settings["num_attention_heads"]
        width = _attention_width(hparams) or settings["hidden_size"]
        head_size = hparams.count(_HEAD_SIZE_KEYS[0], width // heads)
        # The rotary embedding's table is made before any tensor is compared with the model.
        hparams.limited(_HEAD_SIZE_KEYS[0], head_size, _LARGEST_HEAD)
        for key in _HEAD_SIZE_KEYS:
            if hparams.count(key, head_size) != head_size:
                raise hparams.bad_value(key, f"the size of a head, {head_size}")
        if heads % settings.setdefault("num_key_value_heads", heads):
            raise hparams.bad_value("attention.head_count_kv", f"a divisor of {heads}")
        rotation = rope.parameters(hparams, head_size)
        return settings | {"head_dim": head_size, "rope_parameters": rotation}

    def write(self, config: Any) -> Description:
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        require(activation in self.activations, f"the activation {activation}")
        is_causal = not getattr(config, "use_bidirectional_attention", False)
        require(is_causal and getattr(config, "is_causal", True), "bidirectional attention")
        description = super().write(config)
        description.keys |= dict.fromkeys(_HEAD_SIZE_KEYS, rope.head_size_of(config))
        self._write_rope(description, config)
        return description

    def _write_rope(self, description: Description, config: Any) -> None:
        own = rope.of_layers(config, "full")
        kind, keys = own.get("rope_type", "default"), description.keys
        require(own.get("partial_rotary_factor", 1) == 1, "partial rotary embeddings")
        keys["rope.freq_base"] = float(own["rope_theta"])
        if kind in ("linear", "yarn"):
            keys["rope.scaling.type"] = kind
            keys["rope.scaling.factor"] = float(own["factor"])
        if kind == "yarn":
            for option in (*rope.YARN_DEFAULTS, "attention_factor", "mscale", "mscale_all_dim"):
                is_usual = own.get(option) in (None, rope.YARN_DEFAULTS.get(option))
                require(is_usual, f"YaRN's {option}")
            keys["rope.scaling.original_context_length"] = own["original_max_position_embeddings"]
        elif kind == "llama3" and self.rotates_neighbours:
            description.rope_factors = rope.implied_factors(config, rope.head_size_of(config))
        else:
            # Dynamic scaling starts only beyond the context length.
            require(kind in ("default", "linear", "dynamic"), f"the rope scaling {kind}")


def _attention_width(hparams: Hyperparameters) -> int | None:
    """Where two tensors agree on it, so that a misshapen one is still named as such."""
    tensors, names = hparams.tensors, ("blk.0.attn_q.weight", "blk.0.attn_output.weight")
    query, output = (tensors.info(name).shape if name in tensors else () for name in names)
    return query[0] if query and query == output[::-1] else None


def read_biases(hparams: Hyperparameters) -> Settings:
    return {"attention_bias": "blk.0.attn_output.bias" in hparams.tensors}


def read_experts(hparams: Hyperparameters, count_name: str) -> Settings:
    count, used = hparams.count("expert_count"), hparams.count("expert_used_count")
    return {
        count_name: hparams.limited("expert_count", count, MOST_EXPERTS),
        "num_experts_per_tok": hparams.limited("expert_used_count", used, count),
    }


def read_window(hparams: Hyperparameters) -> int | None:
    key = "attention.sliding_window"
    return hparams.count(key) if hparams.get(key) else None
