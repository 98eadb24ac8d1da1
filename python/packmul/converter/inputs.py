"""Opens whatever the user named as the input."""

from __future__ import annotations

import re
from pathlib import Path

from packmul import Error
from packmul.checkpoints.shards import INDEX_NAMES, USUAL_NAMES
from packmul.checkpoints.source import PathLike, starts_as_gguf
from packmul.converter import image_models
from packmul.converter.adapters import adapter_source
from packmul.converter.llama_layout import llama_cpp_source
from packmul.converter.locate import read_config, weight_files
from packmul.converter.safetensors import read_safetensors
from packmul.converter.skeleton import with_layers
from packmul.converter.source import Source, SourceTensor, transposed
from packmul.converter.tokenizer_keys import describe_vocabulary
from packmul.lora import files
from packmul.lora.factors import has_lora_role
from packmul.models.architectures.base import NoLayout

_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.safetensors$")


def is_peft_adapter(path: Path) -> bool:
    """An adapter's file of weights, or a folder that holds one and no model."""
    if not path.is_dir():
        return path.name in files.PEFT_WEIGHTS and path.with_name(files.PEFT_CONFIG).is_file()
    has_model = any((path / name).is_file() for name in (*USUAL_NAMES, *INDEX_NAMES))
    return not has_model and any(is_peft_adapter(it) for it in path.iterdir() if it.is_file())


def is_gguf(path: Path) -> bool:
    """By its content, or by its name, so that the GGUF reader says what is wrong with it."""
    if path.is_dir():
        return False
    if not path.is_file():
        raise Error(f"{path}: not a regular file")
    return starts_as_gguf(path) or path.suffix.lower() == ".gguf"


def safetensors_source(
    path: Path,
    *,
    keep_names: bool,
    architecture: str | None,
    pre_tokenizer: str | None,
    base: PathLike | None = None,
) -> Source:
    if is_peft_adapter(path) and not keep_names:
        if architecture or pre_tokenizer:
            raise Error(f"{path} is an adapter, whose architecture and tokenizer are its base's")
        return adapter_source(path, base)
    if path.is_dir() and (path / files.PEFT_CONFIG).is_file() and not is_peft_adapter(path):
        raise Error(
            f"{path} holds a model and an adapter that loading applies to it, and a GGUF holds "
            f"only one. Merge them first. Or convert each alone: the adapter with --file "
            f"{files.PEFT_WEIGHTS[0]}, and the model from a folder without {files.PEFT_CONFIG}"
        )
    return _model_source(path, keep_names, architecture, pre_tokenizer)


def _model_source(
    path: Path, keep_names: bool, architecture: str | None, pre_tokenizer: str | None
) -> Source:
    if _SHARD.search(path.name):
        raise Error(f"{path} is one shard of a model; give the folder that holds them all")
    config = read_config(path) if path.is_dir() else None
    tensors = read_safetensors(weight_files(path) if path.is_dir() else [path])
    source = Source(tensors)
    if not keep_names and _is_lora(tensors):
        raise Error(
            f"{path} holds a LoRA's factors. A LoRA GGUF needs PEFT's folder, with its "
            f"{files.PEFT_CONFIG}; add_lora takes any other LoRA as it is"
        )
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
    if model_type and not architecture:
        source.tensors = with_layers(path, source.tensors)
    architecture = architecture or image_models.detect_architecture(t.name for t in tensors)
    if architecture not in image_models.ARCHITECTURES:  # ComfyUI reads no transposed weights
        source.tensors = [transposed(it) if it.read_transposed else it for it in source.tensors]
    if architecture:
        source.metadata["general.architecture"] = architecture
    source.notes += image_models.notes_on(architecture)
    return source


def _is_lora(tensors: list[SourceTensor]) -> bool:
    """Some models have low-rank layers of their own, beside their other matrices."""
    matrices = [tensor.name for tensor in tensors if len(tensor.shape) > 1]
    return bool(matrices) and all(map(has_lora_role, matrices))


def _is_causal_mask(tensor: SourceTensor) -> bool:
    """Old checkpoints hold them, and today's models have no place for them."""
    is_table = tensor.name.endswith((".attn.bias", ".attention.bias")) and len(tensor.shape) == 4
    return is_table or tensor.name.endswith(".masked_bias")
