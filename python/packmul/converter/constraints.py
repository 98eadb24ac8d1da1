"""What a GGUF's reader needs of each tensor, for the planner to go by."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from math import prod

from packmul.converter import image_models
from packmul.converter.source import INTEGER_FORMATS, Source, SourceTensor
from packmul.models.loading.stored import has_diffusion_prefix
from packmul.models.parameters import own_forward
from packmul.models.plan import Use, is_quantized
from packmul.models.report import VECTOR
from packmul.recipe.places import Matrix, Place, find_places

_HEAD_NAMES = "output.weight", "lm_head.weight"

# Matrices that are added or that scale. llama.cpp runs many of these only in float.
_NOT_A_LAYER = re.compile(r"norm\.weight$|[._](bias|modulation|tokens?|A_log)$|scale_shift_table")
_TABLE = re.compile(r"(emb[^.]*|wte|shared)(\.\d+)?$")
_NOT_FOR_LLAMA_CPP = re.compile(
    r"(?<!weight)$|conv|altup|laurel|per_layer_model_proj|patch_(embd|merger)|codebook"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\."
)


def constrained(source: Source) -> list[SourceTensor]:
    """Its tensors, each with its place in the model and what may keep it in float."""
    names = {tensor.name for tensor in source.tensors}
    matrices = {
        tensor.name: tensor.matrix or _outline(tensor, names)
        for tensor in source.tensors
        if tensor.format not in INTEGER_FORMATS and tensor.size > tensor.shape[-1]
    }
    parts = defaultdict(list)
    for name, matrix in matrices.items():
        parts[matrix].append(name)
    queries = source.count("attention.head_count")
    heads_per_key = queries // (source.count("attention.head_count_kv") or queries or 1)
    is_image_model = source.architecture in image_models.ARCHITECTURES
    experts, is_prefixed = source.count("expert_count"), has_diffusion_prefix(names)
    places = find_places(
        list(parts), heads_per_key, experts, is_transformer=is_image_model, is_in_order=False
    )
    spellings = {it: _spellings(it, parts[it], places[it]) for it in parts}

    def with_constraints(tensor: SourceTensor) -> SourceTensor:
        if is_image_model:
            tensor = replace(tensor, kept_format=image_models.kept_format(tensor))
        if (matrix := matrices.get(tensor.name)) is None:
            barrier = "integers" if tensor.format in INTEGER_FORMATS else VECTOR
            return replace(tensor, barrier=barrier, matrix=None)
        is_named_so = tensor.name.endswith(".weight") and not source.is_for_llama_cpp
        is_layers = matrix.is_convolution and bool(tensor.slots) and tensor.orig_shape is None
        has_filters = (is_layers and not is_image_model) or set(tensor.shape[2:]) == {1}
        tensor = replace(
            tensor,
            matrix=matrix,
            place=places[matrix],
            has_filters=is_named_so and has_filters,
            may_be_flat=source.architecture in image_models.FLATTENED_ARCHITECTURES,
        )
        if source.is_for_llama_cpp and _is_no_layer(tensor) and not is_quantized(tensor.format):
            tensor = replace(tensor, kept_format=tensor.kept_format or "f32")
        obstacle = _obstacle(tensor, source, is_prefixed)
        return replace(tensor, uses=[Use(tensor.name, spellings[matrix], obstacle)])

    return list(map(with_constraints, source.tensors))


def _spellings(matrix: Matrix, parts: list[str], place: Place) -> set[str]:
    """A pattern may name a layer as `quantize_model` does, and a tied head as a head.

    If it names one part of a weight that the model joins, it holds for all.
    """
    names = {*parts, *matrix.names, *(_HEAD_NAMES if place.role == "head" else ())}
    stacks = {it.rpartition(".")[0] for it in matrix.names if len(matrix.shape) == 3}
    return names | stacks | {it.removesuffix(".weight") for it in names}


def _obstacle(tensor: SourceTensor, source: Source, is_prefixed: bool) -> str | None:
    is_image_model, shape = source.architecture in image_models.ARCHITECTURES, tensor.shape
    if tensor.slots and not is_image_model:
        return layers_obstacle(tensor)
    if _is_no_layer(tensor) or (source.is_for_llama_cpp and _NOT_FOR_LLAMA_CPP.search(tensor.name)):
        return "not the weight of a linear layer or a token embedding"
    if is_image_model and (reason := image_models.reason_to_keep(tensor, prefixed=is_prefixed)):
        return reason
    is_kernel = len(shape) > 3 or (len(shape) == 3 and shape[-1] % 32 != 0)
    if is_kernel and not (tensor.has_filters or (tensor.may_be_flat and len(shape) == 4)):
        return "a convolution kernel or another table that is not a stack of matrices"
    return None


def layers_obstacle(tensor: SourceTensor) -> str | None:
    """Why the model's own layers keep this weight in float."""
    reasons = (slot.obstacle(needs_values=False) or own_forward(slot) for slot in tensor.slots)
    return next(filter(None, reasons), None)


def _is_no_layer(tensor: SourceTensor) -> bool:
    is_exempt = tensor.matrix and (tensor.matrix.is_position_table or tensor.matrix.is_router)
    return bool(is_exempt or _NOT_A_LAYER.search(tensor.name))


def _outline(tensor: SourceTensor, names: set[str]) -> Matrix:
    shape = tensor.own_shape
    if len(shape) > 3 or shape[2:] == (1,):
        return Matrix((tensor.name,), (shape[0], prod(shape[1:])), is_convolution=True)
    # A file does not say which layers look their rows up.
    layer = tensor.name.removesuffix(".weight")
    is_table = bool(_TABLE.search(layer)) and f"{layer}.bias" not in names
    return Matrix((tensor.name,), shape, is_table=is_table)
