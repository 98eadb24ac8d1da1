"""Decides each tensor's format in the output, and the reason where it is not the one asked for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor

from packmul import Error, _native, format_info
from packmul._storage.near_grid import SAMPLE_ROWS
from packmul.checkpoints.transposed import SUFFIX
from packmul.converter import image_models
from packmul.converter.source import (
    INTEGER_FORMATS,
    Source,
    SourceTensor,
    dense,
    is_quantized,
    transposed,
)
from packmul.models.loading.stored import has_diffusion_prefix
from packmul.models.patterns import Patterns, nearest_names
from packmul.recipe import heads, refusals
from packmul.recipe.mixtures import Mixture
from packmul.recipe.places import Matrix, find_places
from packmul.recipe.rules import choose, fitting_format, misfit_reason

VECTOR = "a vector"

_HEAD_NAMES = "output.weight", "lm_head.weight"

# Matrices that are added or that scale. llama.cpp runs many of these only in float.
_NOT_A_LAYER = re.compile(r"norm\.weight$|[._](bias|modulation|tokens?|A_log)$|scale_shift_table")
_TABLE = re.compile(r"(emb[^.]*|wte|shared)(\.\d+)?$")
_NOT_FOR_LLAMA_CPP = re.compile(
    r"(?<!weight)$|conv|altup|laurel|per_layer_model_proj|patch_(embd|merger)|codebook"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\."
)


@dataclass(frozen=True)
class Decision:
    tensor: SourceTensor
    format: str
    requested: str | None
    """None for a tensor that is not meant to be quantized."""
    reason: str | None = None
    stored_row: int | None = None
    """The length of the rows to store it in, with its true shape in `orig_shape`."""
    is_named: bool = False
    """Whether a pattern chose its format."""
    importance: Tensor | None = None
    notes: tuple[str, ...] = ()
    """What calibration found amiss."""
    more_bits: str | None = None
    """Why the recipe asks for more bits than the format that was named."""
    is_stochastic: bool = False
    """Whether rounding to nearest would lose its fine-tune."""
    search: Tensor | None = None
    """For values that were packed before: the importance that finds their scales again."""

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
    def stored_name(self) -> str:
        return self.tensor.name + (SUFFIX if self.tensor.is_transposed else "")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        row = self.stored_row
        return self.tensor.shape if row is None else (self.tensor.size // row, row)

    def middle_rows(self) -> Tensor:
        """A sample of its values, in the output's rows."""
        rows, group = prod(self.tensor.shape[:-1]), self.tensor.row_group
        count = min(rows, -(-SAMPLE_ROWS // group) * group)
        start = (rows - count) // 2 // group * group
        return self.recut(dense(self.tensor.read(start, start + count)[:SAMPLE_ROWS]))

    def recut(self, rows: Tensor) -> Tensor:
        """As the output has them, which for an image model may be in rows of another length."""
        length = self.stored_shape[-1]
        return rows.flatten()[: rows.numel() // length * length].view(-1, length)


def with_joined_parts_alike(decisions: list[Decision]) -> list[Decision]:
    """A model holds its experts as one weight, so all get the most bits that one of them needs."""
    parts = [it for it in decisions if it.tensor.matrix and it.requested and not it.is_named]
    widest = {
        it.tensor.matrix: it for it in sorted(parts, key=lambda it: format_info(it.format).bits)
    }

    def widened(decision: Decision) -> Decision:
        other = widest.get(decision.tensor.matrix, decision)
        if decision.is_named or other.format == decision.format:
            return decision
        return replace(
            other, tensor=decision.tensor, importance=None, is_stochastic=False, search=None
        )

    return list(map(widened, decisions))


def upright_unless_packed(decision: Decision) -> Decision:
    """Floats have no blocks, so they are stored under their own name and shape."""
    if is_quantized(decision.format) or not decision.tensor.is_transposed:
        return decision
    return replace(decision, tensor=transposed(decision.tensor))


class Planner:
    def __init__(self, source: Source, mixture: Mixture, overrides: Mapping[str, str]) -> None:
        self._source = source
        self._mixture = mixture
        self._overrides = overrides
        self._patterns = Patterns(overrides)
        self._is_image_model = source.architecture in image_models.ARCHITECTURES
        self._flattens = source.architecture in image_models.FLATTENED_ARCHITECTURES
        self._prefixed = has_diffusion_prefix(tensor.name for tensor in source.tensors)
        names = {tensor.name for tensor in source.tensors}
        self._matrices = {
            it.name: it.matrix or _outline(it, names)
            for it in source.tensors
            if _is_float_matrix(it)
        }
        queries = source.count("attention.head_count")
        heads_per_key = queries // (source.count("attention.head_count_kv") or queries or 1)
        self._places = find_places(
            list(dict.fromkeys(self._matrices.values())),
            heads_per_key,
            source.count("expert_count"),
            is_transformer=self._is_image_model,
            is_in_order=False,
        )
        self._parts: dict[Matrix, list[str]] = defaultdict(list)
        for name, matrix in self._matrices.items():
            self._parts[matrix].append(name)
        self._matches = {it: self._patterns.first(*self._spellings(it)) for it in self._parts}

    def plan(self) -> list[Decision]:
        self._check_overrides_match()
        decisions = [self._guided(self._decide(tensor)) for tensor in self._source.tensors]
        for decision in decisions:
            if decision.is_rounded and not (decision.is_named or self._mixture.is_pure):
                self._check_is_harmless(decision)
        return decisions

    def _check_is_harmless(self, decision: Decision) -> None:
        tensor, format = decision.tensor, decision.format
        refusals.check_statistics(self._mixture, format)
        if refusals.has_few_levels(format):
            values, row = dense(next(tensor.slabs())).flatten(), decision.stored_shape[-1]
            rows = values[: min(refusals.SAMPLE_ROWS, len(values) // row) * row].view(-1, row)
            try:
                refusals.check_levels(format, rows)
            except Error as error:
                raise Error(f"tensor {tensor.name!r}: {error}") from None

    def _guided(self, decision: Decision) -> Decision:
        if self._mixture.is_pure or not (
            decision.is_rounded and self._is_head(decision.tensor.name)
        ):
            return decision
        tensors = {tensor.name: tensor for tensor in self._source.tensors}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if not (names := heads.last_norm(shapes, decision.stored_shape[-1])):
            return decision
        vectors = (dense(tensors[name].read(0, 1)) for name in names)
        return replace(decision, importance=heads.head_importance(*vectors))

    def _is_head(self, name: str) -> bool:
        return self._places[self._matrices[name]].role == "head"

    def _check_overrides_match(self) -> None:
        names = list(self._matrices)
        for pattern in self._patterns.unused(
            it for matrix in self._parts for it in self._spellings(matrix)
        ):
            raise Error(
                f"the pattern {pattern!r} matches no matrix of the output"
                + nearest_names(pattern, names)
            )

    def _spellings(self, matrix: Matrix) -> set[str]:
        """A pattern may name a layer as `quantize_model` does, and a tied head as a head.

        If it names one part of a weight that the model joins, it holds for all.
        """
        is_head = self._places[matrix].role == "head"
        names = {*self._parts[matrix], *matrix.names, *(_HEAD_NAMES if is_head else ())}
        stacks = {it.rpartition(".")[0] for it in matrix.names if len(matrix.shape) == 3}
        return names | stacks | {it.removesuffix(".weight") for it in names}

    def _decide(self, tensor: SourceTensor) -> Decision:
        if not _is_float_matrix(tensor):
            reason = "integers" if tensor.format in INTEGER_FORMATS else VECTOR
            kept = image_models.kept_format(tensor) if self._is_image_model else tensor.format
            return Decision(tensor, kept, None, reason)
        if (pattern := self._matches[self._matrices[tensor.name]]) is not None:
            return replace(self._fit(tensor, self._overrides[pattern]), is_named=True)
        if obstacle := self._obstacle(tensor):
            return Decision(tensor, self._unquantized_format(tensor), None, obstacle)
        matrix = self._matrices[tensor.name]
        choice = choose(self._mixture, matrix, self._places[matrix])
        if choice.format is None:
            return Decision(tensor, self._unquantized_format(tensor), None, choice.reason)
        return replace(self._fit(tensor, choice.format), more_bits=choice.reason)

    def _is_no_layer(self, tensor: SourceTensor) -> bool:
        matrix = self._matrices[tensor.name]
        return (
            bool(_NOT_A_LAYER.search(tensor.name)) or matrix.is_position_table or matrix.is_router
        )

    def _obstacle(self, tensor: SourceTensor) -> str | None:
        """What the file's reader needs in float, whatever the recipe."""
        if tensor.matrix is not None and not self._is_image_model:
            return tensor.obstacle
        name, shape = tensor.name, tensor.shape
        is_for_llama_cpp = self._source.is_for_llama_cpp
        if self._is_no_layer(tensor) or (is_for_llama_cpp and _NOT_FOR_LLAMA_CPP.search(name)):
            return "not the weight of a linear layer or a token embedding"
        if self._is_image_model and (
            reason := image_models.reason_to_keep(tensor, prefixed=self._prefixed)
        ):
            return reason
        is_kernel = len(shape) > 3 or (len(shape) == 3 and shape[-1] % 32 != 0)
        if is_kernel and not (self._is_pointwise(tensor) or (self._flattens and len(shape) == 4)):
            return "a convolution kernel or another table that is not a stack of matrices"
        return None

    def _is_pointwise(self, tensor: SourceTensor) -> bool:
        is_named_so = tensor.name.endswith(".weight") and not self._source.is_for_llama_cpp
        return is_named_so and set(tensor.shape[2:]) == {1}

    def _unquantized_format(self, tensor: SourceTensor) -> str:
        if self._is_image_model:
            return image_models.kept_format(tensor)
        if self._source.is_for_llama_cpp and self._is_no_layer(tensor):
            return tensor.format if is_quantized(tensor.format) else "f32"
        return tensor.format

    def _fit(self, tensor: SourceTensor, requested: str) -> Decision:
        length = tensor.shape[1 if self._is_pointwise(tensor) else -1]
        format, reason = fitting_format(requested, length), None
        if format != requested and self._flattens and tensor.size % image_models.FLAT_ROW == 0:
            format, length = requested, image_models.FLAT_ROW
        if format != requested:
            reason = misfit_reason(requested, length)
            if not is_quantized(format) and tensor.format not in ("f32", "f64"):
                format = tensor.format
        is_recut = length != tensor.shape[-1] and is_quantized(format)
        return Decision(tensor, format, requested, reason, length if is_recut else None)


def _outline(tensor: SourceTensor, names: set[str]) -> Matrix:
    shape = tensor.orig_shape or tensor.shape
    if len(shape) > 3 or shape[2:] == (1,):
        return Matrix((tensor.name,), (shape[0], prod(shape[1:])), is_convolution=True)
    # A file does not say which layers look their rows up.
    layer = tensor.name.removesuffix(".weight")
    is_table = bool(_TABLE.search(layer)) and f"{layer}.bias" not in names
    return Matrix((tensor.name,), shape, is_table=is_table)


def _is_float_matrix(tensor: SourceTensor) -> bool:
    return tensor.format not in INTEGER_FORMATS and tensor.size > tensor.shape[-1]
