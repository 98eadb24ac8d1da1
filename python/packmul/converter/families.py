"""The model families that can be written for llama.cpp, and the keys that describe each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from packmul.converter.source import NoLayout
from packmul.models.language.keys import windowed_layers
from packmul.models.language.rope import of_layers

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass
class Description:
    """A configuration in llama.cpp's terms."""

    architecture: str
    keys: dict[str, Any]
    """Without the architecture's name in front."""
    rope_factors: Tensor | None = None
    notes: list[str] = field(default_factory=list)


def _require(holds: bool, what: str) -> None:
    """llama.cpp would load such a model and compute something else."""
    if not holds:
        raise NoLayout(f"llama.cpp's version of this architecture does not have {what}")


def _decoder(architecture: str, config: Any, activations: tuple[str, ...]) -> Description:
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    _require(activation in activations, f"the activation {activation}")
    _require(not getattr(config, "use_bidirectional_attention", False), "bidirectional attention")
    _require(getattr(config, "is_causal", True), "bidirectional attention")
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    description = Description(
        architecture,
        {
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "block_count": config.num_hidden_layers,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": head_size,
        },
    )
    _describe_rope(description, config, head_size)
    return description


def _describe_rope(description: Description, config: Any, head_size: int) -> None:
    rope = of_layers(config, "full")
    kind, keys = rope.get("rope_type", "default"), description.keys
    _require(rope.get("partial_rotary_factor", 1) == 1, "partial rotary embeddings")
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
        keys["rope.scaling.factor"] = float(rope["factor"])
    if kind == "yarn":
        defaults = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        for option in (*defaults, "attention_factor", "mscale", "mscale_all_dim"):
            _require(rope.get(option) in (None, defaults.get(option)), f"YaRN's {option}")
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    elif kind == "llama3" and description.architecture == "llama":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        plain = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        description.rope_factors = plain / scaled
    else:
        # Dynamic scaling starts only beyond the context length.
        _require(kind in ("default", "linear", "dynamic"), f"the rope scaling {kind}")


def _llama(config: Any) -> Description:
    description = _decoder("llama", config, ("silu",))
    window = config.sliding_window if config.model_type == "mistral" else None
    if window and window < config.max_position_embeddings:
        # llama.cpp does not read the window, so the context ends where it would begin to count.
        description.keys |= {"attention.sliding_window": window, "context_length": window}
        description.notes.append(
            f"llama.cpp lacks this model's sliding window, so its context is {window} tokens."
        )
    return description


def _qwen(config: Any) -> Description:
    _require("sliding_attention" not in config.layer_types, "a sliding window")
    _require(not getattr(config, "attention_bias", False), "attention biases")
    description = _decoder(config.model_type, config, ("silu",))
    width = config.num_attention_heads * description.keys["attention.key_length"]
    _require(config.model_type != "qwen2" or width == config.hidden_size, "this head size")
    return description


def _gemma(config: Any, architecture: str = "gemma") -> Description:
    _require(not config.attention_bias, "attention biases")
    # The first Gemma's configuration says "gelu" for the tanh form that it was trained with.
    return _decoder(architecture, config, _TANH_GELU + ("gelu",) * (architecture == "gemma"))


def _windowed_gemma(config: Any, architecture: str, period: int, layers_of_27b: int) -> Description:
    description = _gemma(config, architecture)
    # llama.cpp reads no key for the attention scale, and tells the one exception by its depth.
    is_27b = config.num_hidden_layers == layers_of_27b
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    _require(config.query_pre_attn_scalar == assumed, "this query_pre_attn_scalar")
    keys = description.keys
    keys["attention.scale"] = assumed**-0.5
    keys["attention.sliding_window"] = config.sliding_window
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    if windowed != windowed_layers(len(windowed), period):
        keys["attention.sliding_window_pattern"] = windowed
    if config.final_logit_softcapping:
        keys["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return description


def _gemma2(config: Any) -> Description:
    _require(config.attn_logit_softcapping and config.final_logit_softcapping, "uncapped logits")
    description = _windowed_gemma(config, "gemma2", period=2, layers_of_27b=46)
    description.keys["attn_logit_softcapping"] = float(config.attn_logit_softcapping)
    return description


def _gemma3(config: Any) -> Description:
    local = config.rope_parameters["sliding_attention"]
    _require(local.get("rope_type", "default") == "default", "rope scaling in windowed layers")
    description = _windowed_gemma(config, "gemma3", period=6, layers_of_27b=62)
    description.keys["rope.freq_base_swa"] = float(local["rope_theta"])
    return description


def _gpt2(config: Any) -> Description:
    activation = config.activation_function
    _require(activation in _TANH_GELU, f"the activation {activation}")
    is_plain = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
    is_plain = is_plain and getattr(config, "is_causal", True)
    _require(is_plain and not config.add_cross_attention, "this kind of attention")
    keys = {
        "context_length": config.n_positions,
        "embedding_length": config.n_embd,
        "block_count": config.n_layer,
        "feed_forward_length": config.n_inner or 4 * config.n_embd,
        "attention.head_count": config.n_head,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }
    return Description("gpt2", keys)


def _t5(config: Any) -> Description:
    activation = config.feed_forward_proj
    _require(activation in ("relu", "gated-gelu"), f"the activation {activation}")
    # config.json has the function once more, and that one counts.
    functions = _TANH_GELU if activation == "gated-gelu" else ("relu",)
    _require(config.dense_act_fn in functions, f"the activation {config.dense_act_fn}")
    _require(config.relative_attention_max_distance == 128, "this relative_attention_max_distance")
    keys = {
        "context_length": getattr(config, "n_positions", 512),
        "embedding_length": config.d_model,
        "block_count": config.num_layers,
        "feed_forward_length": config.d_ff,
        "attention.head_count": config.num_heads,
        "attention.key_length": config.d_kv,
        "attention.value_length": config.d_kv,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
        "attention.layer_norm_rms_epsilon": float(config.layer_norm_epsilon),
        "attention.relative_buckets_count": config.relative_attention_num_buckets,
    }
    if config.architectures == ["T5EncoderModel"]:
        return Description("t5encoder", keys)
    _require(config.num_decoder_layers <= config.num_layers, "a decoder deeper than the encoder")
    keys["decoder_block_count"] = config.num_decoder_layers
    keys["decoder_start_token_id"] = getattr(config, "decoder_start_token_id", None) or 0
    keys["logit_scale"] = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    description = Description("t5", keys)
    if config.scale_decoder_outputs:
        description.notes.append(
            f"llama.cpp leaves out this model's division of the logits by sqrt({config.d_model}): "
            "greedy decoding is the same, but sampling needs a temperature that much higher."
        )
    return description


# By transformers' `model_type`.
FAMILIES: dict[str, Callable[[Any], Description]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "t5": _t5,
}
