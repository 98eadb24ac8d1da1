"""`load` and `save`, which choose between GGUF and safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul._base.tensors import check_dtype
from packmul._native import Error
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.reading import Checkpoint
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.checkpoints.safetensors.writing import write_safetensors
from packmul.checkpoints.shards import shards_of
from packmul.checkpoints.source import PathLike, checked_path, is_safetensors, locate
from packmul.checkpoints.transposed import as_stored, restored
from packmul.checkpoints.writing import (
    ByteOrder,
    GGUFWriter,
    format_of,
    pieces,
    scale_name_of,
    scale_of,
    unwrapped,
    writing,
)

_MISLEADING_SUFFIXES = ".pt", ".pth", ".ckpt", ".safetensor"


def load(
    source: PathLike,
    filename: PathLike | None = None,
    *,
    dtype: torch.dtype | None = None,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    **hub_options: Any,
) -> Checkpoint:
    """Opens a GGUF or safetensors file as a mapping from names to tensors.

    `source` is a file, any part of a split model, a folder, or a repository on the Hugging Face
    Hub. `subfolder` and `filename` choose among a folder's or a repository's models. Quantized
    tensors stay packed and compute in `dtype`: by default in the one they were saved with, and
    from a GGUF in float32. The others keep their own dtype. `revision`, `token`, `cache_dir`,
    `local_files_only` and `force_download` go to the Hub.

    Of another tool's checkpoint (AWQ, GPTQ, compressed-tensors, FP8, bitsandbytes, gpt-oss), each
    quantized layer is one packed weight, by default in the dtype of the `config.json` beside it.
    """
    if dtype is not None:
        check_dtype("load", "the dtype", dtype)
    path = locate(source, filename, subfolder=subfolder, revision=revision, **hub_options)
    if is_safetensors(path):
        header = PublishedHeader(shards_of(path))
        return (PublishedCheckpoint if header.scheme else SafetensorsCheckpoint)(header, dtype)
    return restored(Checkpoint(path, dtype))


def save(
    state_dict: Mapping[str, Tensor],
    path: PathLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    version: int = 3,
    byte_order: ByteOrder = "little",
    split_bytes: int | None = None,
) -> list[Path]:
    """Writes packed and plain tensors as they are to a file, and returns each part's path.

    A name that ends in .safetensors gives such a file, and any other a GGUF, which the keyword
    options are for. The old file stays whole until the new one is, so `state_dict` may be
    `load(path)`. What `load` returned keeps its own metadata unless other is given.
    """
    options: dict[str, Any] = {
        "version": version,
        "byte_order": byte_order,
        "split_bytes": split_bytes,
    }
    target = checked_path("save", path)
    if target.suffix.lower() in _MISLEADING_SUFFIXES:
        raise Error(
            f"save: {target.name!r} would hold a GGUF. End the name in .gguf or .safetensors, "
            "or use torch.save."
        )
    if metadata is None:
        metadata = state_dict.metadata if isinstance(state_dict, Checkpoint) else {}
    is_gguf = target.suffix.lower() != ".safetensors"
    if is_gguf and type(state_dict) is Checkpoint:
        return _copy(state_dict, path, metadata, options)
    with writing(target):
        if not isinstance(state_dict, Mapping):
            raise Error(f"expected a mapping of names to tensors, not {type(state_dict).__name__}.")
        if not is_gguf and (version, byte_order, split_bytes) != (3, "little", None):
            raise Error("version, byte_order and split_bytes are for GGUF files.")
    if not is_gguf:
        write_safetensors(state_dict, target, metadata)
        return [target]
    with writing(target):
        tensors = dict(as_stored(*item) for item in _with_scales(state_dict).items())
        formats = {name: format_of(name, tensor) for name, tensor in tensors.items()}
    plan = {name: (tensors[name].shape, format) for name, format in formats.items()}
    with GGUFWriter(path, plan, metadata, **options) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)
    return writer.paths


def _copy(
    source: Checkpoint, path: PathLike, metadata: Mapping[str, Any], options: dict[str, Any]
) -> list[Path]:
    infos = [source.info(name) for name in source]
    plan = {it.name: (it.shape, it.format, it.stored_shape) for it in infos}
    with GGUFWriter(path, plan, metadata, **options) as out:
        for info in infos:
            for start, stop in pieces(info.nbytes, info.format):
                out.write(info.name, source.read_bytes(info.name, start, stop))
    return out.paths


def _with_scales(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with `X.scale` after each `X.weight` that has a scale."""
    tensors = {}
    for name, tensor in state_dict.items():
        tensors[name] = unwrapped(tensor)
        if (scale := scale_of(tensor)) == 1:
            continue
        scale_name = scale_name_of(name)
        if (given := state_dict.get(scale_name)) is None:
            tensors[scale_name] = torch.tensor([scale], dtype=torch.float32, device="cpu")
        elif not isinstance(given, Tensor) or given.reshape(-1).tolist() != [scale]:
            raise Error(
                f"tensor {name!r} has the scale {scale}, but {scale_name!r} says otherwise."
            )
    return tensors
