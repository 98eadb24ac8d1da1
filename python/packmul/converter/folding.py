"""Calibration for a GGUF, which cannot hold a scale on a layer's inputs.

Multiplying a weight's columns by s changes nothing if what makes its inputs is divided by s, and
feeds nothing else. So the scale is folded into that layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.calibration.driver import Calibration
from packmul.calibration.statistics import Statistics
from packmul.converter.source import Source, SourceTensor
from packmul.converter.writing import FileDecision, written_bytes, written_format
from packmul.models.architectures import ARCHITECTURES
from packmul.quantizers.fine_tunes import float32

NO_PLACE = "no scale, since no layer before it could take one"

_ARCHITECTURES = [name for name, it in ARCHITECTURES.items() if it.is_pre_norm]
_READERS = {
    "attn_norm": ("attn_q", "attn_k", "attn_v", "attn_qkv"),
    "attn_v": ("attn_output", "attn_o"),
    "attn_qkv": ("attn_output",),
    "ffn_norm": ("ffn_gate", "ffn_up"),
    "ffn_up": ("ffn_down",),
    "output_norm": ("output",),
}


class _Fold(NamedTuple):
    readers: frozenset[str]
    makers: tuple[str, ...]
    """The weight and bias of the norm or linear layer whose last outputs are their inputs."""


class FoldingCalibration(Calibration[SourceTensor]):
    is_for_gguf = True
    _folds: tuple[_Fold, ...] = ()

    def find_folds(self, source: Source) -> None:
        if self._method.scaling and source.is_for_llama_cpp:
            tensors = {tensor.name: tensor for tensor in source.tensors}
            self._folds = tuple(_folds(tensors)) if source.architecture in _ARCHITECTURES else ()

    def _bytes_of(self, decision: FileDecision) -> float:
        return written_bytes(decision)

    def _can_pack(self, decision: FileDecision) -> bool:
        return super()._can_pack(decision) and not decision.is_stochastic

    def _held_back(self) -> set[str]:
        """A matrix waits while the scale of the layer after it may yet be folded into it."""
        return {
            fold.makers[0]
            for fold in self._folds
            if all(self._can_pack(self._decisions[name]) for name in fold.readers)
        }

    def _admit(self, names: list[str], statistics: Statistics) -> None:
        fold = next((fold for fold in self._folds if fold.readers == set(names)), None)
        self._folds = tuple(other for other in self._folds if other.readers.isdisjoint(names))
        scale, notes = None, statistics.notes
        if fold is not None and all(map(self._can_take_scale, fold.makers)):
            if (scale := self._scale_for(names, statistics)) is not None:
                for name in fold.makers:
                    self._change(name, tensor=_outputs_divided(self._decisions[name].tensor, scale))
        elif self._method.scaling:
            notes = (*notes, NO_PLACE)
        for name in names:
            self._change(name, notes=notes)
            self._waiting[name] = statistics, scale

    def _can_take_scale(self, name: str) -> bool:
        """Whether it is still to be rounded, or is written in float32."""
        return name in self._waiting or written_format(self._decisions[name]) == "f32"


def _folds(tensors: Mapping[str, SourceTensor]) -> Iterator[_Fold]:
    for name, maker in tensors.items():
        kind = name.removesuffix(".weight").rpartition(".")[2]
        prefix = name.removesuffix(f"{kind}.weight")
        candidates = (f"{prefix}{reader}.weight" for reader in _READERS.get(kind, ()))
        readers = frozenset(reader for reader in candidates if reader in tensors)
        # Without a gate, the activation function lies between the two layers.
        is_linear = kind != "ffn_up" or f"{prefix}ffn_gate.weight" in tensors
        # Query heads that share a value head would need one scale.
        parts = 3 if kind == "attn_qkv" else 1
        if is_linear and {parts * tensors[it].shape[-1] for it in readers} == {maker.shape[0]}:
            bias = f"{prefix}{kind}.bias"
            yield _Fold(readers, (name, bias) if bias in tensors else (name,))


def _outputs_divided(tensor: SourceTensor, scale: Tensor) -> SourceTensor:
    """A norm's weight, a bias or a matrix, read as float32."""
    divisors = torch.cat([scale.new_ones(tensor.shape[0] - len(scale)), scale])

    def read(start: int, stop: int) -> Tensor:
        values = float32(tensor.read(start, stop))
        return values / (divisors if len(tensor.shape) == 1 else divisors[start:stop, None])

    return replace(tensor, read=read)
