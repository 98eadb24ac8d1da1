"""Decides each tensor's format and how it is rounded, or why it stays as it is.

Every way to quantize a model has the same stages. A source lists its tensors as `Candidate`s,
`ModelRecipe.plan` makes a `Decision` for each, calibration may refine those, and a sink carries
them out: `packing` into a model, or `converter.writing` into a GGUF.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from packmul import Error, PackedTensor, format_info, quantize
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.models.patterns import LayerFilter, Patterns, check_filter, nearest_names
from packmul.models.pruning import SPARSE, Pruning
from packmul.models.report import WeightReport
from packmul.models.slots import Slot
from packmul.quantizers import fine_tunes, small_weights
from packmul.quantizers.fine_tunes import FineTune, float32, search_for_old_scales
from packmul.quantizers.stochastic import redrawn
from packmul.recipe.mixtures import Mixture
from packmul.recipe.places import Matrix, Place, last_norm
from packmul.recipe.rules import Choice, choose, fitting_format

LayerFormats = Mapping[str, str | None]

#: Under a size budget, the plan starts from this: it fits every row that a smaller format does.
BEFORE_BUDGET = "q8_0"

_NO_PRUNING = Pruning()

_NEED_STATISTICS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "int2")
FEW_LEVELS = ("q1_0", "tq1_0", "tq2_0", "q2_0")
# Weights that were trained to the levels lose only what their scale's float16 does.
_MOST_ERROR_ON_LEVELS = 0.02
_WAY_OUT = "take q3_k or more, or insist with pure=True (--pure)"
# Below this many times the median, a norm's largest mean square tells too little.
_OUTLIER = 16


def is_quantized(format: str) -> bool:
    return format not in PLAIN_DTYPES


class Use(NamedTuple):
    """One of the layers that read a tensor. A tied one has several."""

    name: str
    spellings: Collection[str]
    """The names by which a pattern may choose it."""
    obstacle: str | None = None
    """Why it keeps the tensor in float, unless a pattern names it."""


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    name: str
    shape: tuple[int, ...]
    """With the rows that blocks run along. `orig_shape` is its own, if that is another."""
    format: str
    nbytes: int
    _: KW_ONLY
    orig_shape: tuple[int, ...] | None = None
    barrier: str | None = None
    """Why it stays as it is, whatever the caller asks for."""
    uses: Sequence[Use] = ()
    matrix: Matrix | None = None
    """The model's weight that it is, or is a part of."""
    place: Place | None = None
    slots: Sequence[Slot] = ()
    """Where a model holds that weight, if one has been built."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape if self.orig_shape is None else self.orig_shape

    @property
    def stored_format(self) -> str:
        return self.format

    @property
    def has_values(self) -> bool:
        return self.size > 0

    def row_length_for(self, format: str) -> int:
        """The length of the rows in which it would be quantized."""
        return self.shape[-1]

    def carried_fine_tune(self, row_length: int) -> FineTune | None:
        """A sample of its delta and adapters, if it has any."""
        return None

    @abstractmethod
    def sample(self, row_length: int) -> Tensor:
        """Some rows from its middle, in float32 and on the CPU."""

    @abstractmethod
    def whole(self) -> Tensor:
        """Its values, in `shape`. A source may make one row of each filter of a convolution."""

    @abstractmethod
    def naming(self) -> AbstractContextManager[None]:
        """Adds to an error which tensor it is about."""


T = TypeVar("T", bound=Candidate)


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
        """Rounds a head by what the last norm says about its inputs, with no data.

        A few of GPT-2's last features are hundreds of times the rest, and multiply the head's
        errors. The norm that makes them has its largest gains and biases there.
        """
        vectors = list(map(values_of, self.norm))
        if self.importance is not None or not vectors or any(it.is_meta for it in vectors):
            return self
        gain, bias = (it.detach().float().flatten() for it in vectors)
        squares = gain.square() + bias.square()
        usual = squares.median()
        if not (squares.isfinite().all() and squares.max() > _OUTLIER * usual > 0):
            return self
        # A tied head is also looked up, so no channel counts for less than usual.
        return replace(self, importance=squares.clamp_min(usual))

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
        for decision in filter(self._may_refuse, decisions):
            if self._needs_statistics(decision) and not self.mixture.has_statistics:
                raise Error(
                    f"{self.mixture.name} would destroy a model without calibration; give "
                    f"quantize_model calibration= or convert --calibration, {_WAY_OUT}"
                )
            if decision.format in FEW_LEVELS and decision.tensor.has_values:
                with decision.tensor.naming():
                    _check_levels(decision.format, decision.tensor.sample(decision.row_length))

    def check_importance(self, decisions: Iterable[Decision[T]]) -> None:
        """A few matrices may lack one, as layers that never ran do. Lookups have none."""
        needy = [
            it
            for it in filter(self._may_refuse, decisions)
            if self._needs_statistics(it) and not (it.tensor.matrix and it.tensor.matrix.is_table)
        ]
        lacking = [it.tensor.name for it in needy if it.importance is None]
        if 2 * len(lacking) > len(needy):
            raise Error(
                f"{self.mixture.name} would destroy a model without calibration, and "
                f"{len(lacking)} of {len(needy)} matrices have no importance, such as "
                f"{lacking[0]}; measure theirs, {_WAY_OUT}"
            )

    def _may_refuse(self, decision: Decision[T]) -> bool:
        return decision.is_rounded and not (decision.is_named or self.mixture.is_pure)

    def _needs_statistics(self, decision: Decision[T]) -> bool:
        """A mixture of more bits may give such a format to the few matrices that bear it."""
        formats = self.mixture.format, str(decision.format)
        return all(format_info(it).base_name in _NEED_STATISTICS for it in formats)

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
        return replace(decision, norm=last_norm(shapes, decision.row_length))


def _check_levels(format: str, rows: Tensor) -> None:
    """`rows` are a sample of a matrix, in float32."""
    error, size = (quantize(rows, format).dequantize() - rows).norm(), rows.norm()
    if error > _MOST_ERROR_ON_LEVELS * size:
        raise Error(
            f"{format} is for models that were trained to its few levels, and would change these "
            f"weights by {float(error / size):.0%}; {_WAY_OUT}"
        )


def _in_fitting_format(decision: Decision[T], requested: str) -> Decision[T]:
    tensor = decision.tensor
    length = tensor.row_length_for(requested)
    if (format := fitting_format(requested, length)) == requested:
        return decision
    block = format_info(requested).block_values
    misfit = f"rows of {length} do not fit {requested}'s blocks of {block}"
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
