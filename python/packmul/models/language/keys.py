"""Holds a configuration to a file's keys: each one is in effect, or the file is refused."""

from __future__ import annotations

import math
from typing import Any

from packmul import Error
from packmul.models.language import rope
from packmul.models.language.hparams import Hyperparameters

EPSILON = "attention.layer_norm_epsilon"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"

# Sizes that the tensors are checked for, and what does not enter the forward pass.
_NO_ARITHMETIC = {
    *("vocab_size", "context_length", "embedding_length", "embedding_length_out", "block_count"),
    *("decoder_block_count", "feed_forward_length", "expert_feed_forward_length", "expert_count"),
    *("expert_shared_feed_forward_length", "attention.key_length", "attention.value_length"),
    *("attention.relative_buckets_count", "decoder_start_token_id", "pooling_type"),
    *("tensor_data_layout", "rope.scaling.finetuned", "rope.dimension_sections"),
}
# Parts that have tensors of their own, for which a model has a place or not.
_OTHER_PARTS = ("vision.", "mm.", "classifier.", "dense_")
_ACTIVATIONS = {"silu": ("silu", "swiglu"), "gelu": ("gelu", "geglu"), "relu": ("relu", "reglu")}

#: For each key, the values that agree with a configuration.
Values = dict[str, tuple[Any, ...]]


def check_keys(hparams: Hyperparameters, config: Any, own: Values, epsilon_key: str) -> None:
    """A key that is not known here passes only as zero, which turns llama.cpp's features off."""
    has_rope = hasattr(config, "rope_parameters")
    values = _attention(hparams, config) | _layers(hparams, config, epsilon_key) | own
    if has_rope:
        rope.check_scaling(hparams, config)
        values |= _rope(config)
    for key in hparams.own_keys():
        is_rope = key in rope.SCALING_KEYS or (key.startswith("rope.") and not has_rope)
        if is_rope or key in _NO_ARITHMETIC or key.startswith(_OTHER_PARTS):
            continue
        stated = hparams.get(key)
        if key in values and not any(_is_same(stated, value) for value in values[key]):
            raise hparams.bad_value(key, f"{values[key][0]!r:.60} for this model")
        if key not in values and (stated is False or not _is_same(stated, 0)):
            raise Error(
                f"its key {f'{hparams.architecture}.{key}'!r} may change the model's arithmetic, "
                "and packmul cannot apply it"
            )


def _is_same(stated: Any, value: Any) -> bool:
    """Numbers are stored in float32, and some writers repeat one for each layer."""
    if isinstance(stated, list) and not isinstance(value, list):
        return all(_is_same(item, value) for item in stated)
    if isinstance(stated, int | float) and isinstance(value, int | float):
        return math.isclose(stated, value, rel_tol=1e-5)
    return bool(stated == value)


def _attention(hparams: Hyperparameters, config: Any) -> Values:
    heads = config.num_attention_heads
    scale = getattr(config, "query_pre_attn_scalar", rope.head_size_of(config)) ** -0.5
    is_causal = getattr(config, "is_causal", True)
    is_causal = is_causal and not getattr(config, "use_bidirectional_attention", False)
    return _windows(hparams, config) | {
        "attention.head_count": (heads,),
        "attention.head_count_kv": (getattr(config, "num_key_value_heads", heads),),
        "attention.scale": (scale, 0),
        "attention.causal": (is_causal,),
        "attention.rope_pattern": (True,),
        "attn_logit_softcapping": (0,),
    }


def _windows(hparams: Hyperparameters, config: Any) -> Values:
    window, layers = getattr(config, "sliding_window", None), config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    windowed = [bool(window) and kind == "sliding_attention" for kind in kinds]
    sizes = [window] if any(windowed) else [0]
    # A window that holds the whole context is none.
    context, stated = hparams.get("context_length"), hparams.get("attention.sliding_window")
    if not any(windowed) and isinstance(context, int) and isinstance(stated, int):
        sizes.append(max(context, stated))
    patterns: list[Any] = [windowed]
    period = hparams.get("attention.sliding_window_pattern")
    if period == 1 or (isinstance(period, list) and not any(period)):  # no layer has the window
        sizes.append(stated)
    if isinstance(period, int) and windowed == windowed_layers(layers, period):
        patterns.append(period)
    return {
        "attention.sliding_window": (*sizes, 0),
        "attention.sliding_window_pattern": tuple(patterns),
    }


def windowed_layers(layers: int, period: int) -> list[bool]:
    """The last layer of each period sees the whole context."""
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]


def _layers(hparams: Hyperparameters, config: Any, own: str) -> Values:
    epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    other = EPSILON if own == RMS_EPSILON else RMS_EPSILON
    names = ("hidden_activation", "hidden_act", "activation_function", "dense_act_fn")
    activation = next(filter(None, (getattr(config, name, None) for name in names)))
    return {
        own: (epsilon,),
        other: (epsilon,) if hparams.get(own) is None else (hparams.get(other),),
        "hidden_activation": (activation, *_ACTIVATIONS.get(activation.split("_")[0], ())),
        "embedding_scale": (1, 0),
        "residual_scale": (1, 0),
        "logit_scale": (1, 0),
        "final_logit_softcapping": (getattr(config, "final_logit_softcapping", None) or 0,),
        "expert_used_count": (getattr(config, "num_experts_per_tok", 0),),
        "expert_shared_count": (0,),
        "expert_weights_norm": (getattr(config, "norm_topk_prob", True),),
        "expert_weights_scale": (1, 0),
        "expert_gating_func": (1, 0),
        "expert_group_count": (1, 0),
        "expert_group_used_count": (1, 0),
    }


def _rope(config: Any) -> Values:
    full, local = (rope.of_layers(config, kind) for kind in ("full", "sliding"))
    return {
        "rope.freq_base": (full["rope_theta"],),
        "rope.freq_base_swa": (local["rope_theta"],),
        "rope.dimension_count": (rope.head_size_of(config) * full.get("partial_rotary_factor", 1),),
        "rope.scaling.attn_factor": (1,),
        "rope.scaling.yarn_ext_factor": (1, -1),
    }
