"""Pairs a state dict's tensors into each layer's two factors, whichever tool named them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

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
