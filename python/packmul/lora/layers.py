"""Finds the model of a pipeline, and the layers in it, that a name in a LoRA file stands for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from packmul import Error
from packmul.lora import original_names
from packmul.models.hub import is_transformers_model

PEFT_PREFIX = "base_model.model."
_DENOISERS = ("transformer", "unet")
_T5 = ("text_encoder_3", "text_encoder_2")
# Each prefix stands for the first of its components that the pipeline has.
_PREFIXES = {
    "transformer.": _DENOISERS,
    "unet.": _DENOISERS[::-1],
    "diffusion_model.": _DENOISERS,
    "model.diffusion_model.": _DENOISERS,
    "lora_transformer_": _DENOISERS,
    "lora_unet_": _DENOISERS[::-1],
    "text_encoder.": ("text_encoder",),
    "text_encoder_2.": ("text_encoder_2",),
    "text_encoder_3.": ("text_encoder_3",),
    "lora_te_": ("text_encoder",),
    "lora_te1_": ("text_encoder",),
    "lora_te2_": ("text_encoder_2",),
    "lora_te3_": _T5,
    "text_encoders.clip_l.transformer.": ("text_encoder",),
    "text_encoders.clip_g.transformer.": ("text_encoder_2",),
    "text_encoders.t5xxl.transformer.": _T5,
}

# What PEFT, torch.compile and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(r"\.?\b(base_layer|_orig_mod|_checkpoint_wrapped_module)\b")
# Before it used PEFT, diffusers kept the factors in attention processors.
_OLD_ATTENTION = re.compile(r"(\.processor)?\.to_([qkv]|out)_lora$")
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


def models_of(target: object) -> dict[str, nn.Module]:
    """A pipeline's models by name, or a lone model under ""."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise Error(
            f"a LoRA goes on a torch.nn.Module or a diffusers pipeline, not {type(target).__name__}"
        )
    return {name: model for name, model in components.items() if isinstance(model, nn.Module)}


def split_prefix(layer: str, components: Collection[str]) -> tuple[str, str]:
    """The component that a name starts with, or "" for none, and the rest of the name.

    Where tools differ in what they call a component, one of `components` is preferred.
    """
    layer = layer.removeprefix(PEFT_PREFIX)
    for prefix, names in ({f"{name}.": (name,) for name in components} | _PREFIXES).items():
        if layer.startswith(prefix):
            known = (name for name in names if name in components)
            return next(known, names[0]), layer.removeprefix(prefix)
    return "", layer


def denoiser_of(components: Collection[str]) -> str:
    """Where names with no prefix go in a pipeline."""
    return next((name for name in _DENOISERS if name in components), _DENOISERS[0])


class Layers:
    """A model's modules, under the names that they have when nothing wraps them."""

    def __init__(self, model: nn.Module) -> None:
        # A wrapper comes before what it wraps, which so takes over its name.
        self.modules = {
            _WRAPPERS.sub("", f"{name}.").lstrip(".").removeprefix(PEFT_PREFIX)[:-1]: module
            for name, module in model.named_modules(remove_duplicate=False)
        }
        self.model = self.modules[""]
        self._flattened: dict[str, list[str]] = defaultdict(list)
        for name in self.modules:
            self._flattened[_flat(name)].append(name)

    def find(self, name: str) -> list[str]:
        """The layers among which this layer's rows are divided: mostly one, none if unknown."""
        for spelling in self._spellings(name):
            if (found := self._only(spelling)) is not None:
                return [found]
        parts = map(self._only, original_names.diffusers_names(self.model, _flat(name)))
        names = [part or "" for part in parts]
        return names if all(names) else []

    def fused_copies(self, name: str) -> Iterator[tuple[str, int]]:
        """Where diffusers' `fuse_qkv_projections` has copied a layer to, and from which row."""
        own = name.rpartition(".")[2]
        parent = name.removesuffix(own)
        for fused, parts in _FUSED.items():
            if own in parts and all(parent + it in self.modules for it in (fused, *parts)):
                before: list[Any] = [self.modules[parent + it] for it in parts[: parts.index(own)]]
                yield parent + fused, sum(layer.out_features for layer in before)

    def _only(self, name: str) -> str | None:
        if name in self.modules:
            return name
        found = self._flattened.get(_flat(name), [])
        return found[0] if len(found) == 1 else None

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        if match := _OLD_ATTENTION.search(name):
            ending = f"to_{match[2]}" + ".0" * (match[2] == "out")
            name = f"{name[: match.start()]}.{ending if match[1] else f'{match[2]}_proj'}"
            yield name
        if not is_transformers_model(self.model):
            return
        # It may be from the same model with or without a head, or from an older transformers.
        for prefix in (str(self.model.base_model_prefix), "text_model"):
            yield f"{prefix}.{name}"
            yield re.sub(rf"^{prefix}[._]", "", name)
        key = f"{name}.weight"
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        yield key.removesuffix(".weight")

    @cached_property
    def _renamings(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        changes = get_model_conversion_mapping(self.model)
        return [change for change in changes if isinstance(change, WeightRenaming)]


def has_swapped_halves(name: str) -> bool:
    return _flat(name) == original_names.SWAPPED_HALVES


def _flat(name: str) -> str:
    """kohya's spelling."""
    return name.replace(".", "_")
