"""Decides each tensor's format in the output, and the reason where it is not the one asked for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor

from packmul import Error, _native, format_info
from packmul.checkpoints.safetensors.table import natural_order
from packmul.converter import image_models
from packmul.converter.mixtures import Mixture, Place, Role
from packmul.converter.source import (
    FLOAT_FORMATS,
    INTEGER_FORMATS,
    Source,
    SourceTensor,
    is_quantized,
)
from packmul.models.patterns import Patterns, nearest_names
from packmul.models.plan import nearest_format
from packmul.models.sources import has_diffusion_prefix

VECTOR = "a vector"

# The ends of layer names: llama.cpp's, then those of transformers, diffusers and ComfyUI.
_ROLES: dict[Role, str] = {
    "head": r"^output|lm_head",
    "embedding": r"token_embd|embed_tokens|wte",
    "value": r"\w*attn_v|attn_qkv|attn_kv_b|v_proj|qkv_proj|to_v|add_v_proj|to_qkv|qkv|v|value",
    "key": r"\w*attn_k",
    "query": r"\w*attn_q",
    "gate_or_up": r"ffn_(gate|up)\w*",
    "attention_output": r"attn_output|o_proj",
    "down": r"ffn_down\w*|down_proj|ff\w*\.net\.2|(img|txt)_mlp\.2|ffn\.2|fc2|w2",
}
_HEAD_NAMES = "output.weight", "lm_head.weight"
_ROLE_PATTERNS = {role: re.compile(rf"(^|\.)({end})\.weight$") for role, end in _ROLES.items()}

# Matrices that are added or looked up rather than multiplied, and routers, whose small errors
# pick another expert. llama.cpp runs many of these only in float.
_NOT_A_LAYER = re.compile(
    r"(norm|gate_inp|\.gate|router|attn_rel_b|relative_attention_bias|token_type\w*|wpe)\.weight$"
    r"|[._](bias|modulation|pad_token)$|scale_shift_table|rel_pos|emb_pos|position_emb"
    r"|(^|[._])pos_emb[a-z]*(\.weight)?$"
)
_NOT_FOR_LLAMA_CPP = re.compile(
    r"(?<!weight)$|conv|altup|laurel|per_layer_model_proj|patch_(embd|merger)|codebook"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\."
)

# For rows that blocks of 256 do not divide: the sizes that llama-quantize falls back to. Where it
# takes q4_0 for a K-quant, iq4_nl has less error in the same bytes.
_FALLBACKS = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), "iq4_nl"),
    "q2_k": "iq4_nl",
    "q3_k": "iq4_nl",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
    "q2_0": "q4_0",
}


@dataclass(frozen=True)
class Decision:
    tensor: SourceTensor
    format: str
    requested: str | None
    """None for a tensor that is not meant to be quantized."""
    reason: str | None = None
    flatten: bool = False
    """Whether to store it in rows of 256, with its true shape in `orig_shape`."""
    is_named: bool = False
    """Whether a pattern chose its format."""
    importance: Tensor | None = None
    notes: tuple[str, ...] = ()
    """What calibration found amiss."""

    @property
    def is_changed(self) -> bool:
        return self.format != self.tensor.format

    @property
    def is_rounded(self) -> bool:
        return self.is_changed and is_quantized(self.format)

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = _native.gguf_block(self.format)
        return prod(self.shape) // block_values * block_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.tensor.orig_shape is None else self.tensor.orig_shape

    @property
    def stored_shape(self) -> tuple[int, ...]:
        row = image_models.FLAT_ROW
        return (self.tensor.size // row, row) if self.flatten else self.tensor.shape


class Planner:
    def __init__(self, source: Source, mixture: Mixture, overrides: Mapping[str, str]) -> None:
        self._source = source
        self._mixture = mixture
        self._overrides = overrides
        self._patterns = Patterns(overrides)
        self._is_image_model = source.architecture in image_models.ARCHITECTURES
        self._flattens = source.architecture in image_models.FLATTENED_ARCHITECTURES
        self._prefixed = has_diffusion_prefix(tensor.name for tensor in source.tensors)
        self._places = _places(source)

    def plan(self) -> list[Decision]:
        self._check_overrides_match()
        return [self._decide(tensor) for tensor in self._source.tensors]

    def _check_overrides_match(self) -> None:
        names = [tensor.name for tensor in self._source.tensors if _is_float_matrix(tensor)]
        for pattern in self._patterns.unused(it for name in names for it in self._spellings(name)):
            raise Error(
                f"the pattern {pattern!r} matches no matrix of the output"
                + nearest_names(pattern, names)
            )

    def _spellings(self, name: str) -> list[str]:
        """A pattern may name the layer, as in `quantize_model`, and a tied head as a head."""
        place = self._places.get(name)
        names = [name, *(_HEAD_NAMES if place and place.role == "head" else ())]
        return [*names, *(it.removesuffix(".weight") for it in names)]

    def _decide(self, tensor: SourceTensor) -> Decision:
        if not _is_float_matrix(tensor):
            reason = "integers" if tensor.format in INTEGER_FORMATS else VECTOR
            return Decision(tensor, tensor.format, None, reason)
        if (pattern := self._patterns.first(*self._spellings(tensor.name))) is not None:
            return replace(self._fit(tensor, self._overrides[pattern]), is_named=True)
        if obstacle := self._obstacle(tensor):
            return Decision(tensor, self._unquantized_format(tensor), None, obstacle)
        place = self._places.get(tensor.name)
        decision = self._fit(tensor, self._mixture.format_at(place))
        is_favoured = place is not None and place.role == "head" and not self._mixture.is_pure
        return (
            replace(decision, format="q8_0")
            if is_favoured and decision.format == "q5_1"
            else decision
        )

    def _obstacle(self, tensor: SourceTensor) -> str | None:
        name, shape = tensor.name, tensor.shape
        is_for_llama_cpp = self._source.is_for_llama_cpp
        if _NOT_A_LAYER.search(name) or (is_for_llama_cpp and _NOT_FOR_LLAMA_CPP.search(name)):
            return "not the weight of a linear layer or a token embedding"
        if self._is_image_model and (
            reason := image_models.reason_to_keep(tensor, prefixed=self._prefixed)
        ):
            return reason
        is_kernel = len(shape) > 3 or (len(shape) == 3 and shape[-1] % 32 != 0)
        if is_kernel and not (self._flattens and len(shape) == 4):
            return "a convolution kernel or another table that is not a stack of matrices"
        return None

    def _unquantized_format(self, tensor: SourceTensor) -> str:
        if self._is_image_model and len(tensor.shape) == 5:
            return "f32"
        if self._source.is_for_llama_cpp and _NOT_A_LAYER.search(tensor.name):
            return tensor.format if is_quantized(tensor.format) else "f32"
        return tensor.format

    def _fit(self, tensor: SourceTensor, requested: str) -> Decision:
        length, block = tensor.shape[-1], format_info(requested).block_values
        decision = Decision(tensor, requested, requested)
        if length % block == 0:
            return decision
        if self._flattens and tensor.size % image_models.FLAT_ROW == 0:
            return replace(decision, flatten=True)
        fallback = _FALLBACKS.get(requested) or nearest_format(requested, length)
        if fallback in (None, *FLOAT_FORMATS) or length % format_info(str(fallback)).block_values:
            shrinks = self._source.is_for_llama_cpp and tensor.format in ("f32", "f64")
            fallback = "f16" if shrinks else tensor.format
        reason = f"rows of {length} do not fit {requested}'s blocks of {block}"
        return replace(decision, format=str(fallback), reason=reason)


def _places(source: Source) -> dict[str, Place]:
    series: dict[tuple[Role, str], list[str]] = defaultdict(list)
    for tensor in source.tensors:
        roles = (role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(tensor.name))
        if len(tensor.shape) > 1 and (role := next(roles, None)):
            series[role, re.sub(r"\d+", "", tensor.name)].append(tensor.name)
    if not any(role == "head" for role, _ in series):
        series = {
            ("head" if role == "embedding" else role, rest): names
            for (role, rest), names in series.items()
        }
    heads = source.count("attention.head_count")
    heads_per_key = heads // (source.count("attention.head_count_kv") or heads or 1)
    return {
        name: Place(role, index, len(names), heads_per_key, source.count("expert_count"))
        for (role, _), names in series.items()
        for index, name in enumerate(sorted(names, key=natural_order))
    }


def _is_float_matrix(tensor: SourceTensor) -> bool:
    return tensor.format not in INTEGER_FORMATS and tensor.size > tensor.shape[-1]
