"""Where a scale on a layer's inputs can go in a GGUF, which cannot hold one.

Multiplying a weight's columns by s changes nothing if what makes its inputs is divided by s, and
feeds nothing else.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from packmul.converter.source import SourceTensor, dense
from packmul.models.architectures import ARCHITECTURES

_ARCHITECTURES = [name for name, it in ARCHITECTURES.items() if it.is_pre_norm]
_READERS = {
    "attn_norm": ("attn_q", "attn_k", "attn_v", "attn_qkv"),
    "attn_v": ("attn_output", "attn_o"),
    "attn_qkv": ("attn_output",),
    "ffn_norm": ("ffn_gate", "ffn_up"),
    "ffn_up": ("ffn_down",),
    "output_norm": ("output",),
}


@dataclass(frozen=True)
class Fold:
    readers: frozenset[str]
    weight: str
    """Of the norm or linear layer that makes the readers' inputs, as its last outputs."""
    bias: str | None


def find_folds(architecture: str | None, tensors: Mapping[str, SourceTensor]) -> list[Fold]:
    folds = []
    for name, maker in tensors.items() if architecture in _ARCHITECTURES else ():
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
            folds.append(Fold(readers, name, bias if bias in tensors else None))
    return folds


def with_outputs_divided(tensor: SourceTensor, scale: Tensor) -> SourceTensor:
    """A norm's weight, a bias or a matrix, read as float32."""
    divisors = torch.cat([scale.new_ones(tensor.shape[0] - len(scale)), scale])

    def read(start: int, stop: int) -> Tensor:
        values = dense(tensor.read(start, stop))
        return values / (divisors if len(tensor.shape) == 1 else divisors[start:stop, None])

    return replace(tensor, read=read)
