"""Gemma 1 to 3."""

import math
from typing import Any, ClassVar

from packmul.models.architectures.base import TANH_GELU, Description, Settings, require
from packmul.models.architectures.decoder import Decoder, read_window
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import Values, windowed_layers

QUERY_SCALAR = "query_pre_attn_scalar"

_SCALE = "attention.scale"
_PATTERN = "attention.sliding_window_pattern"
_ATTENTION_CAP, _FINAL_CAP = "attn_logit_softcapping", "final_logit_softcapping"


class _AnyGemma(Decoder):
    norm_offset = 1.0
    allows_untied_head = False
    activations: tuple[str, ...] = TANH_GELU

    def write(self, config: Any) -> Description:
        require(not config.attention_bias, "attention biases")
        return super().write(config)

    def values_in_effect(self, config: Any) -> Values:
        return {"embedding_scale": (config.hidden_size**0.5, 0)}


class Gemma(_AnyGemma):
    name = "gemma"
    model_types = written_from = ("gemma",)
    # Its configuration says "gelu" for the tanh form that it was trained with.
    activations = (*TANH_GELU, "gelu")


class _WindowedGemma(_AnyGemma):
    usual_window: ClassVar[int | None]
    period: ClassVar[int]
    #: llama.cpp reads no key for the attention scale, and tells the one exception by its depth.
    layers_of_27b: ClassVar[int]

    def read(self, hparams: Hyperparameters) -> Settings:
        settings, window = super().read(hparams), read_window(hparams) or self.usual_window
        layers, pattern = settings["num_hidden_layers"], hparams.get(_PATTERN)
        if not isinstance(pattern, list):
            period = 0 if pattern == 0 else hparams.count(_PATTERN, self.period)
            pattern = windowed_layers(layers, period)
        if hparams.get(_SCALE):
            settings[QUERY_SCALAR] = _query_scalar(hparams)
        elif layers == self.layers_of_27b:
            settings[QUERY_SCALAR] = settings["hidden_size"] // settings["num_attention_heads"]
        kinds = ["sliding_attention" if window and it else "full_attention" for it in pattern]
        window = window or hparams.count("context_length", 2**17)
        return settings | {"sliding_window": window, "layer_types": kinds}

    def write(self, config: Any) -> Description:
        description = super().write(config)
        is_27b = config.num_hidden_layers == self.layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        require(config.query_pre_attn_scalar == assumed, f"this {QUERY_SCALAR}")
        keys = description.keys
        keys |= {_SCALE: assumed**-0.5, "attention.sliding_window": config.sliding_window}
        windowed = [kind == "sliding_attention" for kind in config.layer_types]
        if windowed != windowed_layers(len(windowed), self.period):
            keys[_PATTERN] = windowed
        if config.final_logit_softcapping:
            keys[_FINAL_CAP] = float(config.final_logit_softcapping)
        return description


def _query_scalar(hparams: Hyperparameters) -> int:
    scale = hparams.number(_SCALE)
    if not 2**-15 <= scale <= 1 or not math.isclose(scale**-2, round(scale**-2), rel_tol=1e-5):
        raise hparams.bad_value(_SCALE, "one over the root of a whole number")
    return round(scale**-2)


class Gemma2(_WindowedGemma):
    name = "gemma2"
    model_types = written_from = ("gemma2",)
    usual_window, period, layers_of_27b = 4096, 2, 46

    def read(self, hparams: Hyperparameters) -> Settings:
        return super().read(hparams) | {
            _ATTENTION_CAP: hparams.number(_ATTENTION_CAP, 50.0),
            _FINAL_CAP: hparams.number(_FINAL_CAP, 30.0),
        }

    def write(self, config: Any) -> Description:
        require(config.attn_logit_softcapping and config.final_logit_softcapping, "uncapped logits")
        description = super().write(config)
        description.keys[_ATTENTION_CAP] = float(config.attn_logit_softcapping)
        return description

    def values_in_effect(self, config: Any) -> Values:
        # Gemma 3 has the setting too, and does not use it.
        cap = config.attn_logit_softcapping or 0
        return super().values_in_effect(config) | {_ATTENTION_CAP: (cap,)}


class Gemma3(_WindowedGemma):
    name = "gemma3"
    model_types = ("gemma3_text",)
    written_from = "gemma3", "gemma3_text"
    allows_untied_head = True
    usual_window, period, layers_of_27b = None, 6, 62

    def read(self, hparams: Hyperparameters) -> Settings:
        settings = super().read(hparams)
        local = {
            "rope_type": "default",
            "rope_theta": hparams.number("rope.freq_base_swa", 10000.0),
        }
        rotations = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
        cap = hparams.number(_FINAL_CAP) if hparams.get(_FINAL_CAP) else None
        return settings | {_FINAL_CAP: cap, "rope_parameters": rotations}

    def write(self, config: Any) -> Description:
        local = config.rope_parameters["sliding_attention"]
        require(local.get("rope_type", "default") == "default", "rope scaling in windowed layers")
        description = super().write(config)
        description.keys["rope.freq_base_swa"] = float(local["rope_theta"])
        return description
