"""Reads safetensors files in rows.

The safetensors package maps a file or reads whole tensors; either way, memory would grow with the
model.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul import Error
from packmul.converter.source import SourceTensor

_HEADER_LIMIT = 100_000_000  # The format's own.

# The stored type, and the narrowest GGUF type that holds its values.
_TYPES = {
    "F64": (torch.float64, "f64"),
    "F32": (torch.float32, "f32"),
    "F16": (torch.float16, "f16"),
    "BF16": (torch.bfloat16, "bf16"),
    "F8_E4M3": (torch.float8_e4m3fn, "bf16"),
    "F8_E5M2": (torch.float8_e5m2, "bf16"),
    "I64": (torch.int64, "i64"),
    "I32": (torch.int32, "i32"),
    "I16": (torch.int16, "i16"),
    "I8": (torch.int8, "i8"),
    "U8": (torch.uint8, "i16"),
    "BOOL": (torch.uint8, "i8"),
}
_WIDENED = {"F8_E4M3": torch.bfloat16, "F8_E5M2": torch.bfloat16, "U8": torch.int16}

# AWQ and GPTQ; compressed-tensors, block FP8 and ModelOpt; ComfyUI; bitsandbytes; gpt-oss.
_QUANTIZATION_PART = re.compile(
    r"(^|\.)(qweight|qzeros"
    r"|weight_(packed|scale|scale_inv|scale_2|global_scale)"
    r"|scaled_fp8|scale_weight|comfy_quant"
    r"|SCB|weight\.(absmax|quant_state\..*|_data|_scale)"
    r"|\w+_proj_blocks)$"
)
_FLOAT_MODEL_NEEDED = "convert the float model that it was made from"


def read_safetensors(paths: Iterable[Path]) -> list[SourceTensor]:
    """The tensors of a file or of a model's shards, in the natural order of their names."""
    found: dict[str, tuple[Path, SourceTensor]] = {}
    for path in paths:
        for tensor in _read_header(path):
            if tensor.name in found:
                other = found[tensor.name][0].name
                raise Error(f"{path}: tensor {tensor.name!r} is also in {other}")
            found[tensor.name] = path, tensor
    return [found[name][1] for name in sorted(found, key=natural_order)]


def natural_order(name: str) -> list[tuple[int, str]]:
    """Puts layer 2 before layer 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]


def refuse_quantized_config(config: dict[str, Any], where: str) -> None:
    scheme = config.get("quantization_config") or config.get("quantization")
    if scheme:
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        named = f" ({method})" if method else ""
        raise Error(f"{where}: the model is already quantized{named}; {_FLOAT_MODEL_NEEDED}")


def _read_header(path: Path) -> list[SourceTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or not 2 <= length <= _HEADER_LIMIT:
            raise Error(f"{path}: {_describe_foreign(start + file.read(64))}")
        if 8 + length > file_size:
            raise Error(f"{path}: cut off in its header: {file_size} of {8 + length} bytes")
        try:
            header = json.loads(b"{" + file.read(length - 1))
        except (ValueError, RecursionError) as error:
            raise Error(f"{path}: the safetensors header is not valid JSON: {error}") from None
    header.pop("__metadata__", None)
    _refuse_quantized(path, header)
    tensors = [_tensor(path, name, entry, 8 + length, file_size) for name, entry in header.items()]
    spans = sorted((*entry["data_offsets"], name) for name, entry in header.items())
    for (_, end, first), (begin, _, second) in pairwise(spans):
        if begin < end:
            raise Error(f"{path}: tensor {second!r} overlaps tensor {first!r}")
    return tensors


def _describe_foreign(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; fetch it with `git lfs pull`"
    if start.lstrip().startswith(b"<"):
        return "a web page, not a model; download it again from the file's own link"
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "a PyTorch pickle; save it as safetensors first"
    return "neither a safetensors nor a GGUF file" if start else "the file is empty"


def _refuse_quantized(path: Path, header: dict[str, Any]) -> None:
    """Codes without their scales would convert without complaint, into noise."""
    for name, entry in header.items():
        kind = str(entry.get("dtype")) if isinstance(entry, dict) else ""
        layer, _, role = name.rpartition(".")
        has_scale = any(f"{layer}.{part}" in header for part in ("scale", "scales"))
        is_codes = kind.startswith(("I", "U")) or (kind.startswith("F8") and has_scale)
        if _QUANTIZATION_PART.search(name) or (role == "weight" and is_codes):
            raise Error(
                f"{path}: the model is already quantized, as tensor {name!r} ({kind}) shows; "
                + _FLOAT_MODEL_NEEDED
            )


def _tensor(path: Path, name: str, entry: Any, data_start: int, file_size: int) -> SourceTensor:
    where = f"{path}: tensor {name!r}"
    try:
        kind, shape, (begin, end) = str(entry["dtype"]), (*entry["shape"],), entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise Error(f"{where} lacks a dtype, a shape or two offsets") from None
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)):
        raise Error(f"{where} has a size or offset that is negative, too large or not whole")
    if kind not in _TYPES:
        raise Error(f"{where} has the type {kind}, which GGUF cannot hold")
    if len(shape) > 5:
        raise Error(f"{where} has {len(shape)} dimensions, and GGUF holds 5 at most")
    dtype, format = _TYPES[kind]
    nbytes = prod(shape) * dtype.itemsize
    if end - begin != nbytes:
        raise Error(f"{where} takes {end - begin} bytes, but {kind} {list(shape)} needs {nbytes}")
    if data_start + end > file_size:
        raise Error(
            f"{where} is cut off: it ends at byte {data_start + end}, and the file has {file_size}"
        )
    # GGUF has no scalars.
    shape = shape or (1,)
    read = partial(_read_rows, path, data_start + begin, kind, shape[-1])
    return SourceTensor(name, shape, format, nbytes, read)


def _read_rows(path: Path, offset: int, kind: str, length: int, start: int, stop: int) -> Tensor:
    dtype = _TYPES[kind][0]
    rows = torch.empty(stop - start, length, dtype=dtype)
    with path.open("rb") as file:
        file.seek(offset + start * length * dtype.itemsize)
        if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
            raise Error(f"{path} became shorter while it was read")
    return rows.to(torch.int8 if kind == "BOOL" else _WIDENED.get(kind, dtype))
