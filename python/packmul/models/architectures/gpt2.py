"""GPT-2."""

from typing import Any

from packmul.models.architectures.base import (
    TANH_GELU,
    Architecture,
    Description,
    Settings,
    require,
)
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import EPSILON

_KEYS = {
    "block_count": "n_layer",
    "embedding_length": "n_embd",
    "attention.head_count": "n_head",
    EPSILON: "layer_norm_epsilon",
}


class Gpt2(Architecture):
    name = "gpt2"
    model_types = written_from = ("gpt2",)
    keys = _KEYS
    epsilon_key = EPSILON
    has_conv1d = True
    applies_tensor_scales = True
    is_pre_norm = True

    def read(self, hparams: Hyperparameters) -> Settings:
        # The keys that llama.cpp's converter writes for these two do not come from the weights.
        return super().read(hparams) | {
            "n_positions": hparams.rows("position_embd.weight"),
            "n_inner": hparams.rows("blk.0.ffn_up.weight"),
        }

    def write(self, config: Any) -> Description:
        activation = config.activation_function
        require(activation in TANH_GELU, f"the activation {activation}")
        is_plain = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
        is_plain = is_plain and getattr(config, "is_causal", True)
        require(is_plain and not config.add_cross_attention, "this kind of attention")
        description = super().write(config)
        description.keys["context_length"] = config.n_positions
        description.keys["feed_forward_length"] = config.n_inner or 4 * config.n_embd
        return description
