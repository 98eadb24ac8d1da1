"""A transformers configuration from a file's header.

transformers' table renames the plain keys. What that table lacks is added here: head sizes, rope
scaling, biases, experts' widths, soft caps and activations all change the logits.
"""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packmul import Error
from packmul.models import hub
from packmul.models.counts import MOST_EXPERTS
from packmul.models.language import rope
from packmul.models.language.header import Header
from packmul.models.language.keys import check_keys, windowed_layers
from packmul.models.sources import have_same_values

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

Settings = dict[str, Any]

_LARGEST_HEAD = 1 << 16
_SCALE = "attention.scale"
_SCALAR = "query_pre_attn_scalar"
_SPECIAL_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    settings: Callable[[Header], Settings]
    model_types: tuple[str, ...]
    """The transformers models that compute what such a file describes."""


def architecture_of(header: Header) -> Architecture:
    name = header.architecture
    if name not in _ARCHITECTURES:
        found = f"its architecture is {name!r}" if name else "it names no architecture"
        raise Error(
            f"{found}, and packmul knows {', '.join(_ARCHITECTURES)}. packmul.load_into fills any "
            "model that you build, from a file that uses the model's own tensor names"
        )
    return _ARCHITECTURES[name]


def build_config(header: Header, overrides: Settings) -> Any:
    """The configuration, in which `architectures` names the model's class."""
    architecture = architecture_of(header)
    settings = {
        "model_type": architecture.model_types[0],
        "vocab_size": header.rows(EMBEDDING),
        **{name: header.vocabulary.token_id(role) for name, role in _SPECIAL_TOKENS.items()},
        "tie_word_embeddings": not _has_own_head(header),
        **architecture.settings(header),
    }
    config = _configured(settings)
    # The caller's own settings win over the file's.
    check_keys(header, config)
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        raise Error(f"{unknown[0]!r} is no option for a GGUF file")
    if overrides:
        config = _configured(settings | overrides)
    config.architectures = config.architectures or [hub.model_class(config).__name__]
    if hasattr(config, _SCALAR) and _SCALAR not in settings | overrides:
        _warn_of_unknown_scale(header, config)
    return config


def check_config(header: Header, config: Any) -> None:
    """Refuses a configuration from elsewhere that computes something else than the file says."""
    check_model_type(header, config)
    check_keys(header, config)


def check_model_type(header: Header, config: Any) -> None:
    if config.model_type not in architecture_of(header).model_types:
        raise Error(f"it holds a {header.architecture} model, not a {config.model_type} model")


def _configured(settings: Settings) -> Any:
    transformers = hub.import_transformers()
    try:
        return transformers.AutoConfig.for_model(**settings)
    except Exception as error:
        raise Error(" ".join(str(error).split())) from error


def _warn_of_unknown_scale(header: Header, config: Any) -> None:
    if (scalar := getattr(config, _SCALAR)) != config.head_dim:
        warnings.warn(
            f"{str(header.tensors.path)!r} does not give its attention scale. packmul takes "
            f"{_SCALAR}={scalar}, as transformers does; llama.cpp takes {config.head_dim}.",
            stacklevel=1,
        )


def _has_own_head(header: Header) -> bool:
    """Some converters write a tied head a second time."""
    tensors = header.tensors
    if HEAD not in tensors or header.architecture == "t5encoder":
        return False
    is_scaled = "output.scale" in tensors or "token_embd.scale" in tensors
    if is_scaled or tensors.info(HEAD).format != tensors.info(EMBEDDING).format:
        return True
    return not have_same_values(tensors[HEAD], tensors[EMBEDDING])


def _renamed(header: Header, table: str, *keys: str) -> Settings:
    """The keys under transformers' names. Its defaults stand in for those that the file lacks."""
    names = importlib.import_module("transformers.integrations.ggml").GGUF_CONFIG_MAPPING[table]
    settings: Settings = {names["block_count"]: header.layers("block_count")}
    present = (key for key in keys if header.get(key) is not None)
    for key in ("embedding_length", "attention.head_count", *present):
        settings[names[key]] = header.number(key) if key.endswith("epsilon") else header.count(key)
    return settings


def _attention_width(header: Header) -> int | None:
    """Where two tensors agree on it, so that a misshapen one is still named as such."""
    tensors, names = header.tensors, ("blk.0.attn_q.weight", "blk.0.attn_output.weight")
    query, output = (tensors.info(name).shape if name in tensors else () for name in names)
    return query[0] if query and query == output[::-1] else None


def _decoder(header: Header) -> Settings:
    settings = _renamed(header, "llama", "context_length", "attention.layer_norm_rms_epsilon")
    heads = settings["num_attention_heads"]
    width = _attention_width(header) or settings["hidden_size"]
    head_size = header.count("attention.key_length", width // heads)
    # The rotary embedding's table is made before any tensor is compared with the model.
    header.limited("attention.key_length", head_size, _LARGEST_HEAD)
    for key in ("attention.value_length", "rope.dimension_count"):
        if header.count(key, head_size) != head_size:
            raise header.bad_value(key, f"the size of a head, {head_size}")
    key_heads = header.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise header.bad_value("attention.head_count_kv", f"a divisor of {heads}")
    return settings | {
        "head_dim": head_size,
        "num_key_value_heads": key_heads,
        "intermediate_size": header.count("feed_forward_length"),
        "rope_parameters": rope.parameters(header, head_size),
    }


def _biases(header: Header) -> Settings:
    return {"attention_bias": "blk.0.attn_output.bias" in header.tensors}


def _experts(header: Header, count_name: str) -> Settings:
    count, used = header.count("expert_count"), header.count("expert_used_count")
    return {
        count_name: header.limited("expert_count", count, MOST_EXPERTS),
        "num_experts_per_tok": header.limited("expert_used_count", used, count),
    }


def _llama(header: Header) -> Settings:
    """Without a window, Mistral computes exactly what Llama does."""
    settings = _decoder(header)
    window = _window(header)
    if header.get("expert_count"):
        experts = _experts(header, "num_local_experts")
        return settings | experts | {"model_type": "mixtral", "sliding_window": window}
    if window is not None:
        return settings | {"model_type": "mistral", "sliding_window": window}
    return settings | _biases(header) | {"mlp_bias": "blk.0.ffn_down.bias" in header.tensors}


def _qwen3(header: Header) -> Settings:
    return _decoder(header) | _biases(header)


def _qwen_experts(header: Header) -> Settings:
    fused = "blk.0.ffn_gate_up_exps.weight"
    is_fused = fused in header.tensors
    width = header.rows(fused) // 2 if is_fused else header.rows("blk.0.ffn_up_exps.weight")
    return _experts(header, "num_experts") | {"moe_intermediate_size": width}


def _normalized(header: Header, default: bool) -> Settings:
    return {"norm_topk_prob": bool(header.get("expert_weights_norm", default))}


def _qwen2_moe(header: Header) -> Settings:
    shared = {"shared_expert_intermediate_size": header.rows("blk.0.ffn_up_shexp.weight")}
    return _decoder(header) | _qwen_experts(header) | shared | _normalized(header, False)


def _qwen3_moe(header: Header) -> Settings:
    return _qwen3(header) | _qwen_experts(header) | _normalized(header, True)


def _window(header: Header) -> int | None:
    key = "attention.sliding_window"
    return header.count(key) if header.get(key) else None


def _windowed_gemma(
    header: Header, window: int | None, period: int, layers_of_27b: int
) -> Settings:
    settings = _decoder(header)
    layers, key = settings["num_hidden_layers"], "attention.sliding_window_pattern"
    pattern = header.get(key)
    if not isinstance(pattern, list):
        pattern = windowed_layers(layers, 0 if pattern == 0 else header.count(key, period))
    if header.get(_SCALE):
        settings[_SCALAR] = _query_scalar(header)
    elif layers == layers_of_27b:
        # llama.cpp's converter writes no key, and it too knows this size by its depth.
        settings[_SCALAR] = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "sliding_window": window or header.count("context_length", 2**17),
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in pattern],
    }


def _query_scalar(header: Header) -> int:
    scale = header.number(_SCALE)
    if not 2**-15 <= scale <= 1 or not math.isclose(scale**-2, round(scale**-2), rel_tol=1e-5):
        raise header.bad_value(_SCALE, "one over the root of a whole number")
    return round(scale**-2)


def _gemma2(header: Header) -> Settings:
    return _windowed_gemma(header, _window(header) or 4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": header.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.number("final_logit_softcapping", 30.0),
    }


def _gemma3(header: Header) -> Settings:
    settings = _windowed_gemma(header, _window(header), period=6, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": header.number("rope.freq_base_swa", 10000.0)}
    cap = "final_logit_softcapping"
    return settings | {
        cap: header.number(cap) if header.get(cap) else None,
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": local,
        },
    }


def _gpt2(header: Header) -> Settings:
    # The converter's keys for these two do not come from the weights.
    return _renamed(header, "gpt2", "attention.layer_norm_epsilon") | {
        "n_positions": header.rows("position_embd.weight"),
        "n_inner": header.rows("blk.0.ffn_up.weight"),
    }


def _t5(header: Header) -> Settings:
    keys = ("feed_forward_length", "attention.key_length", "attention.relative_buckets_count")
    settings = _renamed(header, "t5", "context_length", "attention.layer_norm_epsilon", *keys)
    # llama.cpp reads this key, and transformers the other.
    if header.get(epsilon := "attention.layer_norm_rms_epsilon") is not None:
        settings["layer_norm_epsilon"] = header.number(epsilon)
    is_gated = "enc.blk.0.ffn_gate.weight" in header.tensors
    # UMT5 has a position bias in every layer, and T5 only in the first.
    family = "UMT5" if "enc.blk.1.attn_rel_b.weight" in header.tensors else "T5"
    head = "EncoderModel" if header.architecture == "t5encoder" else "ForConditionalGeneration"
    # By this setting transformers tells the first T5, which scales its logits, from the later ones.
    if header.get("logit_scale"):
        settings["tie_word_embeddings"] = header.number("logit_scale") != 1
    return settings | {
        "model_type": family.lower(),
        "architectures": [family + head],
        "num_decoder_layers": header.layers("decoder_block_count", settings["num_layers"]),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "decoder_start_token_id": int(header.get("decoder_start_token_id", 0)),
    }


_ARCHITECTURES = {
    "llama": Architecture(_llama, ("llama", "mistral", "mixtral")),
    "qwen2": Architecture(_decoder, ("qwen2",)),
    "qwen2moe": Architecture(_qwen2_moe, ("qwen2_moe",)),
    "qwen3": Architecture(_qwen3, ("qwen3",)),
    "qwen3moe": Architecture(_qwen3_moe, ("qwen3_moe",)),
    "gemma": Architecture(_decoder, ("gemma",)),
    "gemma2": Architecture(_gemma2, ("gemma2",)),
    "gemma3": Architecture(_gemma3, ("gemma3_text",)),
    "gpt2": Architecture(_gpt2, ("gpt2",)),
    "t5": Architecture(_t5, ("t5", "mt5", "umt5")),
    "t5encoder": Architecture(_t5, ("t5", "mt5", "umt5")),
}
