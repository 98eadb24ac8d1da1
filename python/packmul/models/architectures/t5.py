"""T5, mT5 and UMT5, whole or as the encoder alone."""

from typing import Any

from packmul.models.architectures.base import (
    TANH_GELU,
    Architecture,
    Description,
    Settings,
    require,
)
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import EPSILON, RMS_EPSILON, Values

_KEYS = {
    "block_count": "num_layers",
    "embedding_length": "d_model",
    "attention.head_count": "num_heads",
    "context_length": "n_positions",
    "feed_forward_length": "d_ff",
    "attention.key_length": "d_kv",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    # transformers reads the first and llama.cpp the second, which therefore wins.
    EPSILON: "layer_norm_epsilon",
    RMS_EPSILON: "layer_norm_epsilon",
}


class _AnyT5(Architecture):
    model_types = "t5", "mt5", "umt5"
    written_from = ("t5",)
    keys = _KEYS
    is_pre_norm = True

    def holds(self, config: Any) -> bool:
        return bool(config.architectures != ["T5EncoderModel"]) == self.has_head

    def read(self, hparams: Hyperparameters) -> Settings:
        settings = super().read(hparams)
        is_gated = "enc.blk.0.ffn_gate.weight" in hparams.tensors
        # UMT5 has a position bias in every layer, and T5 only in the first.
        family = "UMT5" if "enc.blk.1.attn_rel_b.weight" in hparams.tensors else "T5"
        head = "ForConditionalGeneration" if self.has_head else "EncoderModel"
        # By this setting transformers tells the first T5, which scales its logits, from later ones.
        if hparams.get("logit_scale"):
            settings["tie_word_embeddings"] = hparams.number("logit_scale") != 1
        return settings | {
            "model_type": family.lower(),
            "architectures": [family + head],
            "num_decoder_layers": hparams.layers("decoder_block_count", settings["num_layers"]),
            "feed_forward_proj": "gated-gelu" if is_gated else "relu",
            "decoder_start_token_id": int(hparams.get("decoder_start_token_id", 0)),
        }

    def write(self, config: Any) -> Description:
        activation = config.feed_forward_proj
        require(activation in ("relu", "gated-gelu"), f"the activation {activation}")
        # config.json has the function once more, and that one counts.
        functions = TANH_GELU if activation == "gated-gelu" else ("relu",)
        require(config.dense_act_fn in functions, f"the activation {config.dense_act_fn}")
        distance = "relative_attention_max_distance"
        require(getattr(config, distance) == 128, f"this {distance}")
        description = super().write(config)
        description.keys["context_length"] = description.keys["context_length"] or 512
        description.keys["attention.value_length"] = config.d_kv
        return description

    def values_in_effect(self, config: Any) -> Values:
        return {"attention.scale": (1.0, 0), "attention.causal": (True, False)}


class T5Encoder(_AnyT5):
    name = "t5encoder"
    builder = "AutoModelForTextEncoding"
    has_head = False


class T5(_AnyT5):
    name = "t5"
    builder = "AutoModelForSeq2SeqLM"

    def write(self, config: Any) -> Description:
        description = super().write(config)
        require(config.num_decoder_layers <= config.num_layers, "a decoder deeper than the encoder")
        description.keys |= {
            "decoder_block_count": config.num_decoder_layers,
            "decoder_start_token_id": getattr(config, "decoder_start_token_id", None) or 0,
            "logit_scale": _logit_scale(config),
        }
        if config.scale_decoder_outputs:
            description.notes.append(
                "llama.cpp leaves out this model's division of the logits by "
                f"sqrt({config.d_model}): greedy decoding is the same, but sampling needs a "
                "temperature that much higher."
            )
        return description

    def values_in_effect(self, config: Any) -> Values:
        return super().values_in_effect(config) | {"logit_scale": (_logit_scale(config), 0)}


def _logit_scale(config: Any) -> float:
    is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    return float(config.d_model**-0.5) if is_scaled else 1.0
