"""Decides each tensor's format and how it is rounded, or why it stays as it is.

Every way to quantize a model has the same stages. A source lists its tensors as `Candidate`s,
`ModelRecipe.plan` makes a `Decision` for each, calibration may refine those, and a sink carries
them out: `packing` into a model, or `converter.writing` into a GGUF.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from torch import Tensor

from packmul import Error, PackedTensor, format_info, quantize
from packmul.models.candidates import Candidate, is_quantized
from packmul.models.patterns import LayerFilter, Patterns, check_filter, nearest_names
from packmul.models.pruning import SPARSE, Pruning
from packmul.models.report import WeightReport
from packmul.quantizers import fine_tunes, small_weights
from packmul.quantizers.fine_tunes import FineTune, float32, search_for_old_scales
from packmul.quantizers.stochastic import redrawn
from packmul.recipe import heads, refusals
from packmul.recipe.mixtures import Mixture
from packmul.recipe.rules import Choice, choose, fitting_format, misfit_reason

LayerFormats = Mapping[str, str | None]
T = TypeVar("T", bound=Candidate)

#: Under a size budget, the plan starts from this: it fits every row that a smaller format does.
BEFORE_BUDGET = "q8_0"

_NO_PRUNING = Pruning()


@dataclass(frozen=True, eq=False)
class Decision(Generic[T]):
    """What to do with one tensor. With no `format` it stays as it is, for `reason`."""

    tensor: T
    format: str | None = None
    requested: str | None = None
    reason: str | None = None
    more_bits: str | None = None
    """Why the recipe asks for more bits than the format that was named."""
    is_named: bool = False
    """Whether `layer_formats` chose its format."""
    pruning: Pruning = _NO_PRUNING
    importance: Tensor | None = None
    norm: tuple[str, ...] = ()
    """For a head: the names of the last norm's tensors, which guide its rounding."""
    is_stochastic: bool = False
    """Whether rounding to nearest would lose a fine-tune."""
    loses_fine_tune: bool = False
    """Whether it would, and the format allows no other rounding."""
    search: Tensor | None = None
    """For values that were packed before: the importance that finds their scales again."""
    notes: tuple[str, ...] = ()
    """What calibration found amiss."""
    packed: Tensor | None = None
    """The result, if calibration has made it."""

    @property
    def is_changed(self) -> bool:
        return self.format not in (None, self.tensor.format)

    @property
    def is_rounded(self) -> bool:
        return self.is_changed and is_quantized(str(self.format))

    @property
    def row_length(self) -> int:
        """Floats have no blocks to fit, so they keep the tensor's rows."""
        if self.format is None or not is_quantized(self.format):
            return self.tensor.shape[-1]
        return self.tensor.row_length_for(self.format)

    def in_format(self, format: str, more_bits: str | None = None) -> Decision[T]:
        """What the values have shown holds only for the format that they were tried in."""
        plain = replace(self, is_stochastic=False, loses_fine_tune=False, search=None)
        return replace(plain, format=format, requested=format, reason=None, more_bits=more_bits)

    def fitted(self, *, may_grow: bool) -> Decision[T]:
        """With more bits or another rounding, where its values need it."""
        if not (self.is_changed and self.tensor.has_values):
            return self
        decision, format, may_grow = self, str(self.format), may_grow and not self.is_named
        rows = self.tensor.sample(self.row_length)
        if may_grow and small_weights.is_too_small(rows, format):
            return self.in_format(small_weights.FORMAT, small_weights.MORE_BITS)
        tune = self.tensor.carried_fine_tune(self.row_length) or FineTune.merged_into(rows, format)
        if tune is not None:
            format, is_stochastic, is_lost = tune.rounding(format, may_grow=may_grow)
            if format != self.format:
                decision = self.in_format(format, fine_tunes.MORE_BITS)
                rows = self.tensor.sample(decision.row_length)
            decision = replace(decision, is_stochastic=is_stochastic, loses_fine_tune=is_lost)
        return replace(decision, search=search_for_old_scales(rows, format))

    def guided_by_norm(self, values_of: Callable[[str], Tensor]) -> Decision[T]:
        vectors = list(map(values_of, self.norm))
        if self.importance is not None or not vectors or any(it.is_meta for it in vectors):
            return self
        return replace(self, importance=heads.head_importance(*vectors))

    def pack(
        self, rows: Tensor, storable: Callable[[PackedTensor], PackedTensor] = lambda it: it
    ) -> Tensor:
        """All of the tensor, or some rows. A sink may change their scales with `storable`."""
        if self.format == SPARSE:
            return self.pruning.apply(rows, self.importance)
        is_guided = self.importance is not None and not self.is_stochastic
        importance = self.importance if is_guided else self.search
        packed = storable(quantize(rows, str(self.format), importance=importance))
        return redrawn(packed, float32(rows)) if self.is_stochastic else packed

    def report(self, name: str, format: str | None, nbytes: int) -> WeightReport:
        """How it turned out: the sink holds it under this name, in this format and size."""
        stayed_dense = (self.format, format) == (SPARSE, "int8")
        return WeightReport(
            name=name,
            tied=tuple(use.name for use in self.tensor.uses[1:]),
            shape=self.tensor.own_shape,
            format=format,
            requested=self.requested,
            reason="too few zeros for skipping them to pay" if stayed_dense else self.reason,
            bytes_before=self.tensor.nbytes,
            bytes_after=nbytes,
            notes=self.notes,
            more_bits=self.more_bits,
            source_format=self.tensor.stored_format,
        )


class ModelRecipe:
    """What the caller asked for, checked before any model is loaded or touched."""

    def __init__(
        self,
        format: str,
        filter: LayerFilter | None,
        layer_formats: LayerFormats | None,
        pruning: Pruning = _NO_PRUNING,
        importance: Mapping[str, Tensor] | None = None,
        *,
        pure: bool = False,
        is_calibrated: bool = False,
    ) -> None:
        if importance is not None and not isinstance(importance, Mapping):
            raise Error(
                f"importance must map layers' names to tensors, not {type(importance).__name__}"
            )
        check_filter(filter)
        if layer_formats is not None and not isinstance(layer_formats, Mapping):
            raise Error(f"layer_formats must map patterns to formats, not be {layer_formats!r}")
        mixture = Mixture.named(format, pure=pure)
        self.filter = filter
        self.layer_formats = {
            pattern: _checked_layer_format(pattern, name)
            for pattern, name in (layer_formats or {}).items()
        }
        self.importance = dict(importance or {})
        self._patterns = Patterns(self.layer_formats)
        self._pruning = pruning
        formats = {mixture.format, *self.layer_formats.values()}
        if pruning.is_asked_for and SPARSE not in formats:
            if mixture.format != "int8":
                raise Error(f"pruning needs the format {SPARSE}, not {mixture.format}")
            mixture = Mixture.named(SPARSE, pure=pure)
        if pruning.has_block and formats.isdisjoint((SPARSE, "int8")):
            raise Error(f"block is for pruning, which needs the format {SPARSE}")
        self.mixture = replace(mixture, has_statistics=is_calibrated or bool(importance))

    def plan(self, tensors: Sequence[T], layers: Collection[str]) -> list[Decision[T]]:
        """By names and shapes alone. `layers` are all the names that a pattern may match."""
        for pattern in self._patterns.unused(layers):
            names = sorted({name.removesuffix(".weight") for name in layers})
            raise Error(
                f"layer_formats: {pattern!r} matches no matrix that can be packed"
                + nearest_names(pattern, names)
            )
        shapes = {tensor.name: tensor.own_shape for tensor in tensors}
        return [self._with_norm(self._decide(tensor), shapes) for tensor in tensors]

    def fitted(self, decision: Decision[T]) -> Decision[T]:
        return decision.fitted(may_grow=not self.mixture.is_pure)

    def check(self, decisions: Iterable[Decision[T]]) -> None:
        """Refuses a format that would destroy the model, unless the caller insists on it."""
        for decision in decisions:
            tensor, format = decision.tensor, str(decision.format)
            if self._may_refuse(decision):
                refusals.check_statistics(self.mixture, format)
                if refusals.has_few_levels(format) and tensor.has_values:
                    with tensor.naming():
                        refusals.check_levels(format, tensor.sample(decision.row_length))

    def check_importance(self, decisions: Iterable[Decision[T]]) -> None:
        """An importance for a few layers does not calibrate a model. Lookups have none."""
        needy = [
            it
            for it in filter(self._may_refuse, decisions)
            if refusals.needs_statistics(self.mixture, str(it.format))
            and not (it.tensor.matrix and it.tensor.matrix.is_table)
        ]
        lacking = [it.tensor.name for it in needy if it.importance is None]
        refusals.check_coverage(self.mixture, lacking, len(needy))

    def _may_refuse(self, decision: Decision[T]) -> bool:
        return decision.is_rounded and not (decision.is_named or self.mixture.is_pure)

    def _decide(self, tensor: T) -> Decision[T]:
        if tensor.barrier or tensor.matrix is None or tensor.place is None:
            return Decision(tensor, reason=tensor.barrier)
        named = {}
        # One use left in float keeps the others there: packing them would make a second copy.
        for use in tensor.uses:
            pattern, reason = self._patterns.first(*use.spellings), use.obstacle
            if pattern is not None:
                named[use.name] = format = self.layer_formats[pattern]
                reason = None if format else f"excluded by the pattern {pattern!r}"
            if reason:
                tie = "" if use is tensor.uses[0] else f"tied to {use.name}: "
                return Decision(tensor, reason=tie + reason)
        if len(set(named.values())) > 1:
            choices = (f"{name.removesuffix('.weight')} as {it}" for name, it in named.items())
            raise Error(f"layer_formats: tied layers need one format, but got {', '.join(choices)}")
        format = next(iter(named.values()), None)
        choice = Choice(format) if named else choose(self.mixture, tensor.matrix, tensor.place)
        if (requested := choice.format) is None:
            return Decision(tensor, reason=choice.reason)
        decision = Decision(
            tensor,
            requested,
            requested,
            more_bits=choice.reason,
            is_named=bool(named),
            pruning=self._pruning,
            importance=self._importance_of(tensor),
        )
        if requested == SPARSE and tensor.matrix.is_table and not named:
            reason = "an embedding, which pruning would not speed up"
            return replace(decision, format="int8", reason=reason)
        return _in_fitting_format(decision, requested)

    def _importance_of(self, tensor: Candidate) -> Tensor | None:
        names = (name for use in tensor.uses for name in (use.name, *use.spellings))
        return next((self.importance[name] for name in names if name in self.importance), None)

    def _with_norm(
        self, decision: Decision[T], shapes: Mapping[str, tuple[int, ...]]
    ) -> Decision[T]:
        is_head = decision.tensor.place is not None and decision.tensor.place.role == "head"
        if not is_head or self.mixture.is_pure or decision.format in (None, SPARSE):
            return decision
        return replace(decision, norm=heads.last_norm(shapes, decision.row_length))


def _in_fitting_format(decision: Decision[T], requested: str) -> Decision[T]:
    tensor = decision.tensor
    length = tensor.row_length_for(requested)
    if (format := fitting_format(requested, length)) == requested:
        return decision
    misfit = misfit_reason(requested, length)
    if not is_quantized(format) and tensor.format not in ("f32", "f64"):
        return Decision(tensor, None, requested, f"{misfit}, nor a format that saves memory")
    return replace(decision, format=format, reason=misfit)


def _checked_layer_format(pattern: object, format: str | None) -> str | None:
    if not isinstance(pattern, str):
        raise Error(f"layer_formats: a pattern must be a string, not {pattern!r}")
    try:
        return None if format is None else format_info(format).name
    except Error as error:
        raise Error(f"layer_formats[{pattern!r}]: {error}") from error
