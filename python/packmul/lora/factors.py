"""Each layer's two factors, whichever tool named them, and the gain that its settings give them.

Whatever is more than such a product is refused.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from packmul import Error
from packmul.lora.layers import split_prefix
from packmul.lora.problems import Refusals, finite_number
from packmul.quantizers.fine_tunes import float32

# PEFT's own state dicts have the adapter's name after lora_A.
_ROLES = {
    "down": r"lora_A(\.[^.]+)?\.weight|(lora_|lora\.|lora_linear_layer\.)?down\.weight",
    "up": r"lora_B(\.[^.]+)?\.weight|(lora_|lora\.|lora_linear_layer\.)?up\.weight",
    "embedding_down": r"lora_embedding_A(\.[^.]+)?",
    "embedding_up": r"lora_embedding_B(\.[^.]+)?",
    "alpha": r"alpha",
    "base": r"base_layer\.weight",
}
_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:{})".format("|".join(f"(?P<{r}>{text})" for r, text in _ROLES.items()))
)
_OTHER_METHODS = {
    "dora_scale|lora_magnitude_vector": "DoRA is no plain LoRA; load it with PEFT",
    "lokr_": "LoKr is no plain LoRA",
    "hada_": "LoHa is no plain LoRA",
    r"\.lora_mid\.": "a third factor is no plain LoRA",
    r"\.(diff|diff_b|bias)$": "changes to biases and whole tensors have no low rank",
    r"\.weight$": "whole weights, such as PEFT's modules_to_save, are no LoRA factors",
    "": "these are no LoRA factors",
}

_DEFAULT_ALPHA = 8  # PEFT's
# With any of these, an adapter is more than a product added to a matrix.
_OTHER_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_STARTS_THAT_CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@dataclass(frozen=True)
class Factors:
    """A layer's product `up @ down`, under the file's name for the layer."""

    layer: str
    down: Tensor
    """[rank, in], and a convolution's kernel after that."""
    up: Tensor
    """[out, rank]"""
    alpha: float | None
    is_embedding: bool
    """Whether `in` counts the rows of a table."""
    base: Tensor | None
    """The weight that it was trained on, which PEFT saves for embeddings."""


def has_lora_role(key: str) -> bool:
    return "lora" in key and _KEY.fullmatch(key) is not None


def group_by_layer(tensors: Mapping[str, Any], refusals: Refusals) -> dict[str, dict[str, Any]]:
    """Each layer's values by role. No tensor is read, but for those that may be all zero."""
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in tensors.items():
        match = _KEY.fullmatch(key) if isinstance(key, str) else None
        if match is None:
            if not _changes_nothing(str(key), value):
                causes = (
                    c for pattern, c in _OTHER_METHODS.items() if re.search(pattern, str(key))
                )
                refusals.add(next(causes), key)
            continue
        role = next(role for role in _ROLES if match[role])
        if role in layers[match["layer"]]:
            refusals.add("a layer has more than one adapter", key)
        layers[match["layer"]][role] = value
    return layers


def paired(layer: str, values: Mapping[str, Any], refusals: Refusals) -> Factors | None:
    """The layer's factors in float32, if they make a product."""
    is_embedding = "embedding_down" in values
    roles = ("embedding_down", "embedding_up") if is_embedding else ("down", "up")
    if values.keys() - {"alpha", "base"} != {*roles}:
        refusals.add("a layer needs one down and one up factor", layer, f"has {', '.join(values)}")
        return None
    if not all(_has_floats(value) for role, value in values.items() if role != "alpha"):
        refusals.add("factors must be float tensors with values", layer)
        return None
    down, up = (float32(values[role]) for role in roles)
    is_product = min(down.ndim, up.ndim) >= 2 and up.shape[1:].numel() == up.shape[1] == len(down)
    if not is_product or len(down) == 0:
        refusals.add("factors make no product", layer, f"{list(up.shape)} by {list(down.shape)}")
        return None
    if not (down.isfinite().all() and up.isfinite().all()):
        refusals.add("factors hold NaN or infinity", layer)
        return None
    alpha = finite_number(f"the alpha of {layer!r}", values["alpha"]) if "alpha" in values else None
    return Factors(layer, down, up.flatten(1), alpha, is_embedding, values.get("base"))


def _has_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta


def _changes_nothing(key: str, value: Any) -> bool:
    """ComfyUI's extraction writes a difference for every norm and bias, changed or not."""
    return key.endswith((".diff", ".diff_b")) and _has_floats(value) and not value.any()


class Settings:
    """One model's LoraConfig, which may be empty."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._patterns = {name: self._compiled(name) for name in ("alpha_pattern", "rank_pattern")}
        kind = fields.get("peft_type") or "LORA"
        if kind != "LORA":
            raise Error(f"its peft_type is {kind!r}, not 'LORA'; load it with PEFT")
        for option in _OTHER_OPTIONS:
            # For a classifier PEFT lists heads that the model may lack; the tensors will tell.
            if fields.get(option) and not (option == "modules_to_save" and fields.get("task_type")):
                raise Error(f"{option}={fields[option]!r} is no plain LoRA; load it with PEFT")
        start = str(fields.get("init_lora_weights"))
        if start.lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
            raise Error(
                f"with init_lora_weights={start!r} it was trained on changed base weights; have "
                "PEFT convert it to a plain LoRA, or load it with PEFT"
            )

    def gain(self, layer: str, rank: int, alpha: float | None) -> float:
        """The factor of a layer's product. An `alpha` stored with the layer comes first."""
        stated = self._value("rank_pattern", layer, self._fields.get("r"))
        if stated not in (None, rank):
            raise Error(f"its settings give {layer!r} the rank {stated!r}, and its tensors {rank}")
        if alpha is None:
            default = self._fields.get("lora_alpha", _DEFAULT_ALPHA if self._fields else rank)
            alpha = finite_number("lora_alpha", self._value("alpha_pattern", layer, default))
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def _value(self, field: str, layer: str, default: Any) -> Any:
        found = (value for pattern, value in self._patterns[field] if pattern.fullmatch(layer))
        return next(found, default)

    def _compiled(self, field: str) -> list[tuple[re.Pattern[str], Any]]:
        patterns = self._fields.get(field) or {}
        if not isinstance(patterns, Mapping):
            raise Error(f"{field} must map layers to numbers, not be {patterns!r}")
        try:
            return [(re.compile(rf"(?:.*\.)?(?:{key})"), value) for key, value in patterns.items()]
        except re.error as error:
            raise Error(f"{field} has a key that is no regular expression: {error}") from error


def by_component(
    fields: Mapping[str, Any], components: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Splits diffusers' `transformer.r` and the like. Fields with no such prefix are under ""."""
    groups: dict[str, dict[str, Any]] = {"": {}}
    for key, value in fields.items():
        component, field = split_prefix(str(key), components)
        groups.setdefault(component, {})[field] = value
    return groups
