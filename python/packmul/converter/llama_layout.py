"""Gives a transformers checkpoint the tensor names, row order and keys that llama.cpp expects."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul import Error
from packmul.checkpoints.safetensors.table import natural_order
from packmul.converter.generation_keys import pooling_type
from packmul.converter.source import Source, SourceTensor, in_memory, transposed
from packmul.models.architectures import describe, writers_of
from packmul.models.architectures.base import Architecture, Description, NoLayout
from packmul.models.hub import import_transformers, load_config, loading
from packmul.models.language.hparams import EMBEDDING, HEAD
from packmul.models.language.names import tensor_name_map

_GENERATES = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|T5EncoderModel)$")
_UNREAD = re.compile(
    r"(rotary_emb\.\w+|\.attn\.(masked_)?bias|EncDecAttention\.relative_attention_bias\.weight)$"
)
_BLOCK = re.compile(r".*?\.\d+\.")
_RENAMES = (
    (re.compile(r"^(language_model\.model|model\.language_model)\."), "model."),
    (re.compile(r"^language_model\."), ""),
    (re.compile(r"^(en|de)coder\.embed_tokens\."), "shared."),
)


def llama_cpp_source(folder: Path, model_type: object, stored: list[SourceTensor]) -> Source:
    """All but the tokenizer. Raises `NoLayout` if llama.cpp would compute something else."""
    writers_of(model_type)  # transformers need not know any other
    whole = load_config(str(folder))
    notes: list[str] = []
    pooling = pooling_type(folder, notes)
    _check_class(whole, is_pooled=pooling is not None)
    config = getattr(whole, "text_config", whole)
    if max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)) > len(stored):
        raise Error(f"{folder}: config.json names more layers than the checkpoint has tensors")
    description = describe(whole)
    architecture = description.architecture

    tensors, unused = _model_tensors(folder, config, architecture, stored)
    has_head = "lm_head.weight" in tensors or config.tie_word_embeddings
    if not has_head and pooling is None and architecture.has_head:
        raise NoLayout("the checkpoint has no output head")
    named, rename = {}, llama_cpp_names(description)
    for old, tensor in tensors.items():
        if (new := rename(old)) is None:
            raise NoLayout(f"llama.cpp has no place for tensor {old!r}")
        named[new] = replace(tensor, name=new, origin=old)
    _settle_head(named, config, architecture)
    source = Source([_rearranged(named[name], description) for name in sorted(named, key=_order)])
    if (factors := description.rope_factors) is not None:
        source.tensors.append(in_memory("rope_freqs.weight", factors, nbytes=0))

    keys = {"vocab_size": named[EMBEDDING].shape[0], **description.keys}
    if pooling is not None:
        keys["pooling_type"] = pooling
    source.metadata["general.architecture"] = architecture.name
    source.metadata.update({f"{architecture.name}.{key}": value for key, value in keys.items()})
    source.notes += description.notes + notes
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        source.notes.append(f"Left out, as no part of the language model: {unused[0]}{more}.")
    return source


def _check_class(config: Any, *, is_pooled: bool) -> None:
    """An embedding model needs no head."""
    for name in config.architectures or ():
        is_known = hasattr(import_transformers(), name)
        is_bare = is_pooled and is_known and name.endswith("Model") and name != "T5Model"
        has_own_code = not is_known and getattr(config, "auto_map", None)
        if has_own_code or not (is_bare or _GENERATES.search(name)):
            raise NoLayout(f"packmul has no llama.cpp layout for {name}")


def _model_tensors(
    folder: Path, config: Any, architecture: Architecture, stored: list[SourceTensor]
) -> tuple[dict[str, SourceTensor], list[str]]:
    """The checkpoint checked against the model that its configuration builds; and what is over."""
    builder = getattr(import_transformers(), architecture.builder)
    with loading("the model", str(folder)), torch.device("meta"):
        model = builder.from_config(config)
    shapes = {current_name(name): tuple(value.shape) for name, value in model.state_dict().items()}

    found: dict[str, SourceTensor] = {}
    unused = []
    blocks = tuple({match[0] for name in shapes if (match := _BLOCK.match(name))})
    for tensor in stored:
        own = current_name(tensor.name)
        name = own if own in shapes else f"{model.base_model_prefix}.{own}"
        if name not in shapes:
            if _UNREAD.search(name):
                continue
            if own.startswith(blocks) or name.startswith(blocks):
                raise NoLayout(f"llama.cpp has no place for tensor {tensor.name!r}")
            unused.append(tensor.name)
        elif tensor.shape == shapes[name]:
            found[name] = tensor
        else:
            raise Error(
                f"{folder}: tensor {tensor.name!r} has the shape {list(tensor.shape)}, "
                f"but config.json asks for {list(shapes[name])}"
            )
    if config.tie_word_embeddings and "lm_head.weight" in shapes:
        # Either name may be the one that was saved.
        embedding = current_name(next(name for name, _ in model.named_parameters()))
        if embedding not in found and "lm_head.weight" in found:
            found[embedding] = found.pop("lm_head.weight")
        del shapes["lm_head.weight"]
    if missing := [name for name in shapes if name not in found and name != "lm_head.weight"]:
        raise Error(f"{folder}: the checkpoint lacks tensor {missing[0]!r} ({len(missing)} in all)")
    return found, unused


def current_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def llama_cpp_names(description: Description) -> Callable[[str], str | None]:
    """From the `current_name` of a model's tensor to the file's, if that has a place for it."""
    layers = max(description.keys["block_count"], description.keys.get("decoder_block_count", 0))
    names = tensor_name_map(description.architecture.name, layers, "writing a file for llama.cpp")
    return lambda own: (
        HEAD if own == "lm_head.weight" else names.get_name(own, (".weight", ".bias"))
    )


def _settle_head(named: dict[str, SourceTensor], config: Any, architecture: Architecture) -> None:
    """llama.cpp reads the embedding where there is no head, so a copy is wasted space."""
    if HEAD not in named:
        return
    pairs = zip(named[HEAD].slabs(), named[EMBEDDING].slabs(), strict=True)
    if config.tie_word_embeddings and all(torch.equal(a.float(), b.float()) for a, b in pairs):
        del named[HEAD]
    elif not architecture.allows_untied_head:
        raise NoLayout("llama.cpp's version of this architecture has no separate output head")


def _order(name: str) -> tuple[bool, list[tuple[int, str]]]:
    return name != EMBEDDING, natural_order(name)


def _rearranged(tensor: SourceTensor, description: Description) -> SourceTensor:
    architecture, name = description.architecture, tensor.name
    if len(tensor.shape) == 1:
        # llama.cpp's element-wise operators take float32 only.
        shift = architecture.norm_offset * name.endswith("norm.weight")
        tensor = replace(tensor.then(lambda rows: rows.float() + shift), format="f32")
    if architecture.has_conv1d and name.startswith("blk.") and len(tensor.shape) == 2:
        return replace(transposed(tensor), is_transposed=False)
    return in_rotary_order(tensor, description)


def in_rotary_order(tensor: SourceTensor, description: Description) -> SourceTensor:
    """For a tensor with a row or a value for each output: a weight, a bias or a LoRA's factor."""
    if description.architecture.rotates_neighbours and re.search(r"\.attn_[qk]\.", tensor.name):
        return _interleaved(tensor, description.keys["attention.key_length"])
    return tensor


def _interleaved(tensor: SourceTensor, head_size: int) -> SourceTensor:
    """transformers rotates a head's two halves against each other, and llama.cpp neighbours."""
    is_bias = len(tensor.shape) == 1

    def reorder(rows: Tensor) -> Tensor:  # a gather keeps a packed weight's blocks
        order = torch.arange(rows.shape[is_bias]).view(-1, 2, head_size // 2).mT.flatten()
        return rows[:, order] if is_bias else rows[order]

    return replace(tensor.then(reorder), row_group=1 if is_bias else head_size)
