"""Rotary embeddings: from llama.cpp's keys and factors to transformers' parameters."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from packmul import Error
from packmul.models.hub import import_transformers
from packmul.models.language.hparams import Hyperparameters

FACTORS = "rope_freqs.weight"

# Of these, Llama 3 models differ only in the factor.
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
#: Those that `parameters` applies and `check_scaling` compares.
SCALING_KEYS = (
    *(f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length")),
    *("rope.scale_linear", "rope.scaling.yarn_truncate", *_YARN_KEYS.values()),
)


def of_layers(config: Any, kind: str) -> dict[str, Any]:
    """The parameters of the layers with "full" or "sliding" attention."""
    found: dict[str, Any] = config.rope_parameters.get(f"{kind}_attention", config.rope_parameters)
    return found


def parameters(hparams: Hyperparameters, head_size: int) -> dict[str, Any]:
    """The `rope_parameters` of a configuration."""
    theta = hparams.number("rope.freq_base", 10000.0)
    scaling = _scaling(hparams)
    if FACTORS in hparams.tensors:
        if scaling["rope_type"] != "default":
            raise Error(f"it has both {FACTORS!r} and {scaling['rope_type']} rope scaling")
        scaling = _scaling_by_factors(hparams, theta, head_size)
    return {"rope_theta": theta, **scaling}


def head_size_of(config: Any) -> int:
    size: int = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
    return size


def check_factors(hparams: Hyperparameters, config: Any) -> None:
    """The file's factors have no parameter to go to, so the configuration must imply them."""
    head_size = head_size_of(config)
    factors = _read_factors(hparams, head_size)
    if not torch.allclose(implied_factors(config, head_size), factors, rtol=1e-4):
        raise Error(
            f"tensor {FACTORS!r} scales the rotary embedding in a way that the model's "
            f"configuration does not; it needs rope_parameters={parameters(hparams, head_size)}"
        )


def check_scaling(hparams: Hyperparameters, config: Any) -> None:
    """A file without scaling may be given some, as Qwen's are for long texts."""
    stated = _scaling(hparams)
    if stated["rope_type"] == "default":
        return
    own = YARN_DEFAULTS | {k: v for k, v in of_layers(config, "full").items() if v is not None}
    if "attn_factor" in own:
        stated.pop("attention_factor", None)
    for name, value in stated.items():
        is_number = isinstance(value, float) and name in own
        if not (
            math.isclose(value, own[name], rel_tol=1e-5) if is_number else own.get(name) == value
        ):
            raise Error(
                "its keys scale the rotary embedding in a way that the model's configuration does "
                f"not; it needs rope_parameters with {stated}"
            )


def _scaling(hparams: Hyperparameters) -> dict[str, Any]:
    kind = hparams.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise hparams.bad_value("rope.scaling.type", "'none', 'linear' or 'yarn'")
    key = "rope.scaling.factor" if hparams.get("rope.scaling.factor") else "rope.scale_linear"
    is_amplified = kind == "yarn" and hparams.get(_YARN_KEYS["attention_factor"])
    if kind == "none" or (hparams.get(key) in (None, 0, 1) and not is_amplified):
        return {"rope_type": "default"}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": hparams.number(key)}
    if kind == "yarn":
        context = hparams.count("context_length")
        original = hparams.count("rope.scaling.original_context_length", context)
        scaling["original_max_position_embeddings"] = original
        scaling["truncate"] = bool(hparams.get("rope.scaling.yarn_truncate", True))
        scaling |= {
            name: hparams.number(key) for name, key in _YARN_KEYS.items() if hparams.get(key)
        }
        # The converter also stores vLLM's attn_factor here, which is set to cancel YaRN's own.
        own = 1 + 0.1 * math.log(scaling["factor"])
        if math.isclose(scaling.get("attention_factor", 0) * own, 1, rel_tol=1e-5):
            scaling["attention_factor"] = 1.0
    return scaling


def _scaling_by_factors(hparams: Hyperparameters, theta: float, head_size: int) -> dict[str, Any]:
    factors = _read_factors(hparams, head_size)
    llama3 = {**_LLAMA3, "factor": float(factors.max())}
    trial = import_transformers().LlamaConfig(
        head_dim=head_size,
        max_position_embeddings=2**17,
        rope_parameters={"rope_theta": theta, **llama3},
    )
    if torch.allclose(implied_factors(trial, head_size), factors, rtol=1e-4):
        return llama3
    # This type takes any factors.
    return {
        "rope_type": "longrope",
        "short_factor": factors.tolist(),
        "long_factor": factors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": hparams.count("context_length"),
    }


def _read_factors(hparams: Hyperparameters, head_size: int) -> Tensor:
    shape = list(hparams.tensors.info(FACTORS).shape)
    if shape != [head_size // 2]:
        raise Error(f"tensor {FACTORS!r} has the shape {shape}, not [{head_size // 2}]")
    factors = hparams.tensors[FACTORS].float()
    if not ((factors > 0) & (factors < math.inf)).all():
        raise Error(f"tensor {FACTORS!r} must hold numbers above zero")
    return factors


def implied_factors(config: Any, head_size: int) -> Tensor:
    """What the configuration divides each frequency by."""
    kind, theta = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    with torch.device("cpu"):
        plain: Tensor = theta ** -(torch.arange(0, head_size, 2).float() / head_size)
        if kind == "default":
            return torch.ones_like(plain)
        scaled: Tensor = import_transformers().ROPE_INIT_FUNCTIONS[kind](config)[0]
    return plain / scaled
