"""What PEFT's LoraConfig says of a layer's scale, and which of its options are no plain LoRA."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from packmul import Error
from packmul.lora.components import split_prefix
from packmul.lora.problems import finite_number

_DEFAULT_ALPHA = 8  # PEFT's
# With any of these, an adapter is more than a product added to a matrix.
_OTHER_METHODS = (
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


class Settings:
    """One model's LoraConfig, which may be empty."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._patterns = {name: self._compiled(name) for name in ("alpha_pattern", "rank_pattern")}
        kind = fields.get("peft_type") or "LORA"
        if kind != "LORA":
            raise Error(f"its peft_type is {kind!r}, not 'LORA'; load it with PEFT")
        for option in _OTHER_METHODS:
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
