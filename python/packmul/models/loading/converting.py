"""Renames, splits and stacks a checkpoint's tensors by transformers' rules, keeping them packed."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from packmul import Error, PackedTensor, fallbacks, from_blocks, from_codes
from packmul.models.loading.fitting import shapes_agree
from packmul.models.loading.stored import StoredTensor
from packmul.models.slots import slots_by_name

# Old checkpoints hold these tables, which today's models compute.
_COMPUTED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"
# ComfyUI's CLIP files hold these beside the encoder, and a CLIPTextModel does without them.
_CLIP_HEAD = r"^(text_projection(\.weight)?|logit_scale)$"

_NVFP4_GROUP = 16
_E4M3_ONE = 0x38


def converted(
    model: Any, sources: Mapping[str, StoredTensor], *, may_have_own_names: bool
) -> dict[str, StoredTensor]:
    """The sources as `from_pretrained` would make them. Those without a place keep their names."""
    shapes = {name: source.shape for name, source in sources.items()}
    own = _own_names(model, shapes) if may_have_own_names else set()
    result = {name: source for name, source in sources.items() if name in own}
    if not (others := [name for name in sources if name not in own]):
        return result
    rules = _Rules(model)
    needless = [_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    if model.config.model_type == "clip_text_model":
        needless.append(_CLIP_HEAD)
    conversions: dict[str, _Conversion] = {}
    for name in sorted(others, key=rules.loading.dot_natural_key):
        new, pattern = rules.target(name)
        is_open = new in rules.places and new not in result
        if is_open and pattern is not None:
            converter = rules.converters_by_pattern[pattern]
            conversion = conversions.setdefault(new, _Conversion(model, new, converter))
            conversion.inputs.append((pattern, sources[name]))
        elif is_open:
            result[new] = sources[name]
        elif name in rules.places or not any(re.search(it, name) for it in needless):
            result[name] = sources[name]
    for conversion in conversions.values():
        result |= conversion.outputs()
    return result


def targets(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The name of the model's tensor into which `converted` puts each of a file's."""
    own, rules = _own_names(model, shapes), _Rules(model)
    return {name: name if name in own else rules.target(name)[0] for name in shapes}


def _own_names(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    slots = slots_by_name(model)
    return {
        it for it in shapes.keys() & slots if shapes_agree(shapes[it], slots[it].parameter.shape)
    }


class _Rules:
    def __init__(self, model: Any) -> None:
        self.loading = loading = import_module("transformers.core_model_loading")
        mapping = import_module("transformers.conversion_mapping")
        changes = mapping.get_model_conversion_mapping(model)
        self._renamings = [it for it in changes if isinstance(it, loading.WeightRenaming)]
        self._converters = [it for it in changes if isinstance(it, loading.WeightConverter)]
        self.converters_by_pattern = {
            pattern: it for it in self._converters for pattern in it.source_patterns
        }
        self.places, self._prefix = dict.fromkeys(model.state_dict(), True), model.base_model_prefix

    def target(self, name: str) -> tuple[str, str | None]:
        """The new name, and the pattern of the converter that is to make it, if any."""
        new, pattern = self.loading.rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.places
        )
        return new, pattern


class _Conversion:
    """One of transformers' converters, and the tensors that it is to take."""

    def __init__(self, model: Any, target: str, converter: Any) -> None:
        self._model, self._target, self._converter = model, target, converter
        self.inputs: list[tuple[str, StoredTensor]] = []
        self._waiting: dict[str, Tensor] = {}

    def outputs(self) -> dict[str, StoredTensor]:
        first, *others = (source.stored_name for _, source in self.inputs)
        label = f"{first} and {len(others)} more" if others else first
        try:
            empty = self._run([torch.empty(it.shape, device="meta") for _, it in self.inputs])
        except (RuntimeError, ValueError) as error:
            raise Error(f"tensor {label!r} cannot become {self._target}: {error}") from error
        return {
            name: StoredTensor(label, tuple(value.shape), partial(self._read, name))
            for name, value in empty.items()
        }

    def _read(self, name: str) -> Tensor:
        if name not in self._waiting:
            values = _joinable({it.stored_name: it.read() for _, it in self.inputs})
            try:
                with fallbacks("error"):
                    self._waiting = self._run(values)
            except Error as error:
                raise Error(
                    f"transformers rearranges it in a way that cannot stay packed ({error})"
                ) from error
        return self._waiting.pop(name)

    def _run(self, values: list[Tensor]) -> dict[str, Tensor]:
        """Empties the list, so that each step frees what it has used."""
        converter = deepcopy(self._converter)
        for pattern, source in self.inputs:
            take: Callable[[], Tensor] = [values.pop(0)].pop
            converter.add_tensor(self._target, source.stored_name, pattern, take)
        made = converter.convert(self._target, model=self._model, config=self._model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


def _joinable(weights: Mapping[str, Tensor]) -> list[Tensor]:
    """Separate weights, such as experts, in one format and with one scale for the whole."""
    (first_name, first), *others = weights.items()
    for name, other in others:
        if _kind(other) != _kind(first):
            raise Error(
                f"the model holds {first_name!r} ({_kind(first)}) and {name!r} ({_kind(other)}) "
                "as one weight, so they need one format"
            )
    packed = [it for it in weights.values() if isinstance(it, PackedTensor)]
    orders = {None if it.input_order is None else it.input_order.numpy().tobytes() for it in packed}
    if len(orders) > 1:
        raise Error(
            "act-order gives each of these an order of its own, but the model holds them as one "
            "weight, which has only one"
        )
    if len({it.scale for it in packed}) > 1 and packed[0].format == "nvfp4":
        warnings.warn(
            "NVFP4 weights with different tensor scales, such as experts, are joined as fp8 in "
            "groups of 16. Their values stay, and they take 10 bits each in place of 4.5.",
            stacklevel=1,
        )
        return list(map(_with_float_scales, packed))
    return list(weights.values())


def _kind(weight: Tensor) -> str:
    return weight._storage.format.name if isinstance(weight, PackedTensor) else "in float"


def _with_float_scales(weight: PackedTensor) -> PackedTensor:
    """An nvfp4 block is four E4M3 scales and then its codes, all of which E4M3 holds exactly."""
    blocks = weight.to_blocks().reshape(-1, 36).clone()
    scales = blocks[:, :4].view(torch.float8_e4m3fn).float() * weight.scale
    blocks[:, :4] = _E4M3_ONE
    codes = from_blocks(blocks, "nvfp4", weight.shape).dequantize().to(torch.float8_e4m3fn)
    scales = scales.view(*weight.shape[:-1], -1)
    return from_codes(codes, "fp8", scales, dtype=weight.dtype, group_size=_NVFP4_GROUP)
