"""Renames, splits and stacks a checkpoint's tensors by transformers' rules, keeping them packed."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from packmul import Error, fallbacks
from packmul.models.loading.joining import joinable
from packmul.models.sources import Source

# Old checkpoints hold these tables, which today's models compute.
_COMPUTED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"


def converted(model: Any, sources: Mapping[str, Source]) -> dict[str, Source]:
    """The sources as `from_pretrained` would make them. Those without a place keep their names."""
    loading = import_module("transformers.core_model_loading")
    changes = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [it for it in changes if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in changes if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    needless = [_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    places, prefix = dict.fromkeys(model.state_dict(), True), model.base_model_prefix

    result: dict[str, Source] = {}
    conversions: dict[str, _Conversion] = {}
    for name in sorted(sources, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(name, renamings, converters, prefix, places)
        if new in places and pattern is not None:
            conversion = conversions.setdefault(new, _Conversion(model, new, by_pattern[pattern]))
            conversion.inputs.append((pattern, sources[name]))
        elif new in places and new not in result:
            result[new] = sources[name]
        elif name in places or not any(re.search(it, name) for it in needless):
            result[name] = sources[name]
    for conversion in conversions.values():
        result |= conversion.outputs()
    return result


class _Conversion:
    """One of transformers' converters, and the tensors that it is to take."""

    def __init__(self, model: Any, target: str, converter: Any) -> None:
        self._model, self._target, self._converter = model, target, converter
        self.inputs: list[tuple[str, Source]] = []
        self._waiting: dict[str, Tensor] = {}

    def outputs(self) -> dict[str, Source]:
        first, *others = (source.stored_name for _, source in self.inputs)
        label = f"{first} and {len(others)} more" if others else first
        try:
            empty = self._run([torch.empty(it.shape, device="meta") for _, it in self.inputs])
        except (RuntimeError, ValueError) as error:
            raise Error(f"tensor {label!r} cannot become {self._target}: {error}") from error
        return {
            name: Source(label, tuple(value.shape), partial(self._read, name))
            for name, value in empty.items()
        }

    def _read(self, name: str) -> Tensor:
        if name not in self._waiting:
            values = joinable({it.stored_name: it.read() for _, it in self.inputs})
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
