"""Reads safetensors files in rows, so that memory does not grow with the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from packmul import Error
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint, read_rows
from packmul.checkpoints.safetensors.table import Entry
from packmul.converter.packed_safetensors import PackedWeights
from packmul.converter.skeleton import as_in_float
from packmul.converter.source import SourceTensor

# The narrowest GGUF type that holds each stored type's values.
_FORMATS = {
    **{format.upper(): format for format in PLAIN_DTYPES},
    "F8_E4M3": "bf16",
    "F8_E5M2": "bf16",
    "U8": "i16",
    "BOOL": "i8",
}

# AWQ and GPTQ; compressed-tensors, block FP8 and ModelOpt; ComfyUI; bitsandbytes; gpt-oss.
_QUANTIZATION_PART = re.compile(
    r"(^|\.)(qweight|qzeros"
    r"|weight_(packed|scale|scale_inv|scale_2|global_scale)"
    r"|scaled_fp8|scale_weight|comfy_quant"
    r"|SCB|weight\.(absmax|quant_state\..*|_data|_scale)"
    r"|\w+_proj_blocks)$"
)
_FLOAT_MODEL_NEEDED = "convert the float model that it was made from"


def read_safetensors(paths: Sequence[Path]) -> list[SourceTensor]:
    """The tensors of a file or of a model's shards, in the natural order of their names."""
    header = PublishedHeader(paths)
    file = (PublishedCheckpoint if header.scheme else SafetensorsCheckpoint)(header, torch.float32)
    packed = PackedWeights(header, file)
    plain = {name: header.first_entry(name) for name in header.tensors if name not in packed}
    _refuse_quantized(plain)
    tensors = []
    for name, info in header.tensors.items():
        if len(info.shape) > 5:
            where = header.first_entry(name).where
            raise Error(f"{where} has {len(info.shape)} dimensions, and GGUF holds 5 at most")
        tensors.append(_tensor(name, plain[name]) if name in plain else packed.tensor(name))
    return as_in_float(tensors, file) if isinstance(file, PublishedCheckpoint) else tensors


def _refuse_quantized(entries: dict[str, Entry]) -> None:
    """Codes of no known scheme would convert without complaint, into noise."""
    scaled = {layer for layer, _, role in (it.rpartition(".") for it in entries) if "scale" in role}
    for name, entry in entries.items():
        kind = entry.kind
        layer, _, role = name.rpartition(".")
        is_codes = kind.startswith(("I", "U")) or (kind.startswith("F8") and layer in scaled)
        if _QUANTIZATION_PART.search(name) or (role == "weight" and is_codes):
            raise Error(
                f"{entry.path}: the model is already quantized, as tensor {name!r} ({kind}) "
                f"shows; {_FLOAT_MODEL_NEEDED}"
            )


def _tensor(name: str, entry: Entry) -> SourceTensor:
    if entry.kind not in _FORMATS:
        raise Error(f"{entry.where} has the type {entry.kind}, which GGUF cannot hold")
    shape = entry.shape or (1,)  # GGUF has no scalars
    return SourceTensor(name, shape, _FORMATS[entry.kind], entry.nbytes, partial(_rows, entry))


def _rows(entry: Entry, start: int, stop: int) -> Tensor:
    return read_rows(entry, start, stop).to(PLAIN_DTYPES[_FORMATS[entry.kind]])
