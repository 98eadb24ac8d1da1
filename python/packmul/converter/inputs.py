"""Opens whatever the user named as the input."""

from __future__ import annotations

import os
import re
from pathlib import Path

from packmul import Error
from packmul.checkpoints.source import PathLike, checked_path, locate, starts_as_gguf
from packmul.converter import image_models
from packmul.converter.llama_layout import llama_cpp_source
from packmul.converter.locate import download, is_hub_name, read_config, weight_files
from packmul.converter.safetensors import read_safetensors
from packmul.converter.source import NoLayout, Source, SourceTensor
from packmul.converter.vocabulary import describe_vocabulary

_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.safetensors$")


def find_input(source: PathLike, filename: str | None, revision: str | None) -> Path:
    """A GGUF, a safetensors file or a model's folder on this machine."""
    path = checked_path("convert", source)
    if is_hub_name(source):
        if filename and filename.lower().endswith(".gguf"):
            return locate(source, filename, revision=revision)
        return download(str(source), (filename or "").strip("/"), revision)
    if revision is not None:
        raise Error(f"{path}: only a Hub repository has revisions")
    path /= filename or ""
    if not os.path.exists(path):
        raise Error(f"{path}: there is no such file or folder")
    holds_only_gguf = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    return locate(path, None) if holds_only_gguf else path


def is_gguf(path: Path) -> bool:
    """By its content, or by its name, so that the GGUF reader says what is wrong with it."""
    if path.is_dir():
        return False
    if not path.is_file():
        raise Error(f"{path}: not a regular file")
    return starts_as_gguf(path) or path.suffix.lower() == ".gguf"


def safetensors_source(
    path: Path, *, keep_names: bool, architecture: str | None, pre_tokenizer: str | None
) -> Source:
    if _SHARD.search(path.name):
        raise Error(f"{path} is one shard of a model; give the folder that holds them all")
    config = read_config(path) if path.is_dir() else None
    tensors = read_safetensors(weight_files(path) if path.is_dir() else [path])
    source = Source(tensors)
    model_type = (config or {}).get("model_type")
    if model_type and (masks := sum(map(_is_causal_mask, tensors))):
        source.tensors = [tensor for tensor in tensors if not _is_causal_mask(tensor)]
        source.notes.append(f"Left out {masks} attention masks, which transformers computes.")
    if model_type and not (keep_names or architecture):
        try:
            laid_out = llama_cpp_source(path, model_type, tensors)
            describe_vocabulary(laid_out, path, pre_tokenizer)
            return laid_out
        except NoLayout as cause:
            source.notes.append(
                "The checkpoint's tensor names are kept, so the file is for packmul.load_into and "
                f"will not run in llama.cpp: {cause}."
            )
    elif path.is_file() and (path.parent / "config.json").is_file() and not keep_names:
        source.notes.append(
            "A lone file keeps its tensor names. For llama.cpp, give the model's folder instead."
        )
    architecture = architecture or image_models.detect_architecture(t.name for t in tensors)
    if architecture:
        source.metadata["general.architecture"] = architecture
    return source


def _is_causal_mask(tensor: SourceTensor) -> bool:
    """Old checkpoints hold them, and today's models have no place for them."""
    is_table = tensor.name.endswith((".attn.bias", ".attention.bias")) and len(tensor.shape) == 4
    return is_table or tensor.name.endswith(".masked_bias")
