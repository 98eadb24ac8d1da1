"""Gives llama.cpp's tensors a transformers model's names, and undoes what its converter did."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from packmul import Error, PackedTensor
from packmul._base.imports import import_optional
from packmul.checkpoints import Checkpoint
from packmul.models.architectures import architecture_named
from packmul.models.architectures.base import Architecture
from packmul.models.language import rope
from packmul.models.language.configs import check_model_type
from packmul.models.language.hparams import HEAD, Hyperparameters
from packmul.models.loading.stored import StoredTensor
from packmul.models.slots import Slot, find_tied_slots

_EXPERTS = re.compile(r"layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj$")
_ROTATED = re.compile(r"\.attn_([qk])\.(?:weight|bias)$")


def tensor_name_map(architecture: str, layers: int, purpose: str) -> Any:
    gguf = import_optional("gguf", purpose)
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], layers)


def name_table(model: Any, tensors: Checkpoint) -> Callable[[str], str]:
    """From a parameter's name to llama.cpp's, by the table that transformers uses too."""
    hparams = Hyperparameters(tensors)
    config = model.config
    check_model_type(hparams, config)
    layers = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
    table = tensor_name_map(hparams.architecture, layers, "reading llama.cpp's tensor names")

    def stored_name(name: str) -> str:
        if match := _EXPERTS.search(name):
            return f"blk.{match[1]}.ffn_{match[2]}_exps.weight"
        # A model without a head lacks the prefix of its checkpoint's names.
        spellings = (f"{model.base_model_prefix}.{name}", name)
        found = (table.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), name)

    return stored_name


def translated(
    model: Any,
    tensors: Checkpoint,
    stored: Mapping[str, StoredTensor],
    stored_name: Callable[[str], str],
) -> dict[str, StoredTensor]:
    """The sources under the model's names. Those that it has no place for keep their own."""
    hparams, config = Hyperparameters(tensors), model.config
    architecture = architecture_named(hparams.architecture)
    left = {name: source for name, source in stored.items() if not _has_no_effect(name, model)}
    if architecture.rotates_neighbours and left.pop(rope.FACTORS, None) is not None:
        rope.check_factors(hparams, config)
    if not architecture.has_conv1d:
        _split_attention(left, hparams)
    _join_experts(left)

    sources, used = {}, set()
    for slot in (slot for slots in find_tied_slots(model) for slot in slots):
        name = stored_name(slot.name)
        if name in left:
            sources[slot.name] = _undone(name, left[name], slot, architecture, config)
            used.add(name)
    return {name: source for name, source in left.items() if name not in used} | sources


def _has_no_effect(name: str, model: Any) -> bool:
    """Whether the tensor is for a part that this class of model leaves out."""
    if name == HEAD:
        return model.get_output_embeddings() is None
    # Old T5 checkpoints have a position bias for cross-attention that nothing reads.
    is_unread = name.endswith(".cross_attn_rel_b.weight")
    return name.startswith("dec.") and (is_unread or not model.config.is_encoder_decoder)


def _undone(
    name: str, source: StoredTensor, slot: Slot, architecture: Architecture, config: Any
) -> StoredTensor:
    if slot.transposed and len(source.shape) == 2:
        return source.then(Tensor.t, source.shape[::-1])
    if architecture.norm_offset and name.endswith("norm.weight"):
        return source.then(lambda stored: stored.float() - architecture.norm_offset)
    if architecture.rotates_neighbours and (match := _ROTATED.search(name)):
        heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
        return source.then(partial(halves_from_pairs, heads))
    return source


def halves_from_pairs(heads: int, tensor: Tensor) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers one row from each half."""
    order = torch.arange(len(tensor), device="cpu").view(heads, -1, 2).transpose(1, 2)
    return tensor[order.reshape(-1)]


def _layers_with(sources: Mapping[str, StoredTensor], part: str) -> list[tuple[str, str]]:
    """What stands before and after `part` in the names that have it."""
    return [name.partition(part)[::2] for name in sources if part in name]


def _split_attention(sources: dict[str, StoredTensor], hparams: Hyperparameters) -> None:
    for layer, suffix in _layers_with(sources, ".attn_qkv."):
        names = [f"{layer}.attn_{letter}.{suffix}" for letter in "qkv"]
        if any(name in sources for name in names):
            continue
        fused = sources.pop(f"{layer}.attn_qkv.{suffix}")
        heads = hparams.count("attention.head_count")
        key_heads = hparams.count("attention.head_count_kv", heads)
        head_size, rest = divmod(fused.shape[0], heads + 2 * key_heads)
        if rest:
            raise Error(f"tensor {fused.stored_name!r} has {fused.shape[0]} rows, not whole heads")
        start = 0
        for name, count in zip(names, (heads, key_heads, key_heads), strict=True):
            rows = count * head_size
            # Unlike a slice, a gather lets go of the other rows.
            take = itemgetter(torch.arange(start, start + rows, device="cpu"))
            sources[name] = fused.then(take, (rows, *fused.shape[1:]))
            start += rows


def _join_experts(sources: dict[str, StoredTensor]) -> None:
    for layer, suffix in _layers_with(sources, ".ffn_gate_exps."):
        gate_name, up_name, name = (
            f"{layer}.ffn_{part}_exps.{suffix}" for part in ("gate", "up", "gate_up")
        )
        gate, up = sources[gate_name], sources.get(up_name)
        if up is None or name in sources or len(gate.shape) != 3:
            continue
        if up.shape != gate.shape:
            raise Error(f"tensors {gate_name!r} and {up_name!r} differ in shape")
        del sources[gate_name], sources[up_name]
        experts, rows, columns = gate.shape
        read = partial(_read_joined, gate, up)
        sources[name] = StoredTensor(f"{gate_name} + {up_name}", (experts, 2 * rows, columns), read)


def _read_joined(gate: StoredTensor, up: StoredTensor) -> Tensor:
    stacks = gate.read(), up.read()
    kinds = {
        (s._storage.format.name, s.scale) if isinstance(s, PackedTensor) else s.dtype
        for s in stacks
    }
    if len(kinds) > 1:
        raise Error("transformers holds them as one weight, so they need one format and one scale")
    return torch.cat(stacks, dim=1)
