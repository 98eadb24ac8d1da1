"""Reads safetensors files in rows, so that memory does not grow with the model."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from packmul import Error, format_info
from packmul._base.formats import has_own_rows
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.safetensors.flat import assemble
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint, as_matrix, read_rows
from packmul.checkpoints.safetensors.table import Entry
from packmul.checkpoints.writing import scale_of
from packmul.converter.skeleton import as_in_float
from packmul.converter.source import SourceTensor
from packmul.quantizers.fine_tunes import FineTune, float32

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

    @lru_cache(maxsize=1)  # one packed weight is in memory at a time
    def matrix(name: str, is_transposed: bool) -> Tensor:
        return as_matrix(file[name].mT if is_transposed else file[name])

    plain = {
        name: header.first_entry(name) for name in header.tensors if not header.is_packed(name)
    }
    _refuse_quantized(plain)
    tensors = []
    for name, info in header.tensors.items():
        if len(info.shape) > 5:
            where = header.first_entry(name).where
            raise Error(f"{where} has {len(info.shape)} dimensions, and GGUF holds 5 at most")
        if name in plain:
            tensors.append(_tensor(name, plain[name]))
        else:
            tensors.append(_packed_tensor(name, header, partial(matrix, name)))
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


def _packed_tensor(
    name: str, header: PublishedHeader, matrix: Callable[[bool], Tensor]
) -> SourceTensor:
    """Rows of blocks stay so. Any other weight reads as its float32 values."""
    info = header.tensors[name]
    shape, format = info.shape or (1,), format_info(info.format)
    parts = {} if name in header.layers else header.stored[name].keys

    def values(start: int, stop: int) -> Tensor:
        return float32(matrix(False)[start:stop])

    def fine_tune(row_length: int) -> FineTune | None:
        weight = matrix(False)
        # GPT-2's layers hold the transpose of what is packed, and llama.cpp's layout undoes that.
        is_turned = not weight.is_contiguous() and len(weight) == row_length
        return FineTune.carried_by(weight.t() if is_turned else weight)

    tensor = SourceTensor(name, shape, "f32", info.nbytes, values, decoded_from=info.format)
    if "delta" in parts or "down" in parts:
        return replace(tensor, fine_tune=fine_tune)
    if len(parts) != 1 or has_own_rows(format) or info.format in PLAIN_DTYPES:
        return tensor
    # Its description tells whether its blocks are all there is to it, and which way they run.
    blocks = torch.empty(0, dtype=torch.uint8, device="meta")
    empty = assemble(name, header.stored[name], {"blocks": blocks})
    if scale_of(empty) != 1 or empty.storage_offset():
        return tensor
    if empty.is_contiguous() and shape[-1] % format.block_values == 0:
        return replace(tensor, format=info.format, read=lambda a, b: matrix(False)[a:b])
    if empty.ndim > 1 and empty.mT.is_contiguous() and shape[-2] % format.block_values == 0:
        return replace(tensor, read_transposed=lambda a, b: matrix(True)[a:b])
    return tensor
