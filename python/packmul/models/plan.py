"""Decides each weight's format, or why it stays in float."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from packmul import Error, PackedTensor, format_info, quantize
from packmul._base.errors import printable_errors
from packmul.models.layers import is_pointwise, is_supported_layer
from packmul.models.patterns import (
    LayerFilter,
    Patterns,
    check_filter,
    nearest_names,
    passes_filter,
)
from packmul.models.pruning import SPARSE, Pruning
from packmul.models.report import WeightReport
from packmul.models.slots import Slot, find_tied_slots, stored_bytes
from packmul.quantizers import small_weights, values_to_pack
from packmul.quantizers.fine_tunes import MORE_BITS, FineTune, float32, search_for_old_scales
from packmul.quantizers.stochastic import redrawn
from packmul.recipe import heads, refusals
from packmul.recipe.mixtures import Mixture
from packmul.recipe.places import Matrix, Place, find_places
from packmul.recipe.rules import Choice, choose, fitting_format, misfit_reason

LayerFormats = Mapping[str, str | None]

_NO_PRUNING = Pruning()


@dataclass(frozen=True)
class Decision:
    """What to do with one parameter. With no `format` it stays as it is, for `reason`."""

    slots: list[Slot]
    format: str | None = None
    requested: str | None = None
    reason: str | None = None
    pruning: Pruning = _NO_PRUNING
    importance: Tensor | None = field(default=None, compare=False)
    is_named: bool = False
    """Whether `layer_formats` chose its format."""
    notes: tuple[str, ...] = ()
    more_bits: str | None = None
    """Why the recipe asks for more bits than the format that was named."""
    is_forced: bool = False
    """Whether the caller insists on the format, whatever it does to the model."""
    norm: tuple[str, ...] = ()
    """For a head: the names of the last norm's parameters, which guide its rounding."""
    is_stochastic: bool = False
    """Whether rounding to nearest would lose a fine-tune."""
    search: Tensor | None = field(default=None, compare=False)
    """For values that were packed before: the importance that finds their scales again."""

    def fitted_to(self, matrix: Tensor) -> Decision:
        """With more bits or another rounding, where these values need it."""
        if self.format and not self.is_forced and small_weights.is_too_small(matrix, self.format):
            return self._widened(small_weights.FORMAT, small_weights.MORE_BITS)
        decision = self._with_fine_tune(matrix)
        if decision.format is None:
            return decision
        return replace(decision, search=search_for_old_scales(matrix, decision.format))

    def _widened(self, format: str, cause: str) -> Decision:
        return replace(self, format=format, requested=format, reason=None, more_bits=cause)

    def _with_fine_tune(self, matrix: Tensor) -> Decision:
        """For values that a packed model had before it was fine-tuned and expanded."""
        if self.format is None or (tune := FineTune.merged_into(matrix, self.format)) is None:
            return self
        format, is_stochastic, _ = tune.rounding(self.format, may_grow=not self.is_forced)
        decision = replace(self, is_stochastic=is_stochastic)
        return decision if format == self.format else decision._widened(format, MORE_BITS)

    def check_values(self, matrix: Tensor) -> None:
        if not self.is_forced and refusals.has_few_levels(str(self.format)):
            rows = matrix[(0,) * (matrix.dim() - 2)][: refusals.SAMPLE_ROWS]
            refusals.check_levels(str(self.format), values_to_pack("quantize", rows).float())

    def guided_by_norm(self, model: nn.Module) -> Decision:
        """Once the model has its values."""
        vectors = [model.get_parameter(name) for name in self.norm]
        if self.importance is not None or not vectors or any(it.is_meta for it in vectors):
            return self
        return replace(self, importance=heads.head_importance(*vectors))

    def pack(self, slot: Slot, values: Tensor) -> Tensor:
        """Values with the slot's shape, in blocks along the layer's inputs."""
        matrix = slot.as_matrix(values)
        self.check_values(matrix)
        if self.format == SPARSE:
            return slot.from_matrix(self.pruning.apply(matrix, self.importance))
        importance = (
            self.search if self.is_stochastic or self.importance is None else self.importance
        )
        packed = quantize(matrix, str(self.format), importance=importance)
        return slot.from_matrix(redrawn(packed, float32(matrix)) if self.is_stochastic else packed)

    def report(self, result: Tensor, bytes_before: int) -> WeightReport:
        """How it turned out: `result` took the parameter's place."""
        format = result._storage.format.name if isinstance(result, PackedTensor) else None
        stayed_dense = (self.format, format) == (SPARSE, "int8")
        return WeightReport(
            name=self.slots[0].name,
            tied=tuple(slot.name for slot in self.slots[1:]),
            shape=() if nn.parameter.is_lazy(result) else tuple(result.shape),
            format=format,
            requested=self.requested,
            reason="too few zeros for skipping them to pay" if stayed_dense else self.reason,
            bytes_before=bytes_before,
            bytes_after=stored_bytes(result),
            notes=self.notes,
            more_bits=self.more_bits,
        )


class Recipe:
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
        self._filter = filter
        self._layer_formats = {
            pattern: _checked_layer_format(pattern, name)
            for pattern, name in (layer_formats or {}).items()
        }
        self._patterns = Patterns(self._layer_formats)
        self._importance = dict(importance or {})
        self._pruning = pruning
        if pruning.is_asked_for and SPARSE not in (mixture.format, *self._layer_formats.values()):
            if mixture.format != "int8":
                raise Error(f"pruning needs the format {SPARSE}, not {mixture.format}")
            mixture = Mixture.named(SPARSE, pure=pure)
        if pruning.has_block and not {SPARSE, "int8"} & {
            mixture.format,
            *self._layer_formats.values(),
        }:
            raise Error(f"block is for pruning, which needs the format {SPARSE}")
        self._mixture = replace(mixture, has_statistics=is_calibrated or bool(importance))

    @printable_errors()
    def plan(self, model: nn.Module, *, before_loading: bool = False) -> list[Decision]:
        """A decision for each of the model's parameters; tied ones share theirs.

        `before_loading` says that the parameters on the meta device are about to get values.
        """
        self._check_patterns_match(model)
        self._check_importance_names(model)
        groups = find_tied_slots(model)
        matrices = {slots[0]: outline(slots) for slots in groups if _is_matrix(slots[0])}
        places = find_places(list(matrices.values()))
        decisions = []
        for slots in groups:
            if reason := self._reason_to_keep(slots, before_loading):
                decisions.append(Decision(slots, reason=reason))
                continue
            matrix = matrices[slots[0]]
            decision = self._decide(slots, matrix, places[matrix])
            if places[matrix].role == "head" and self._guides_head(decision):
                decision = replace(decision, norm=_last_norm(groups, matrix))
            if not before_loading:
                decision = decision.guided_by_norm(model).fitted_to(slots[0].matrix)
            decisions.append(decision)
        return decisions

    def check(self, decisions: Iterable[Decision]) -> None:
        """Refuses a format that would destroy the model, as far as that needs no values."""
        for decision in decisions:
            if decision.format is not None and not decision.is_forced:
                refusals.check_statistics(self._mixture, decision.format)

    def _guides_head(self, decision: Decision) -> bool:
        return not self._mixture.is_pure and decision.format not in (None, SPARSE)

    def _check_importance_names(self, model: nn.Module) -> None:
        layers = [name for name, _ in model.named_modules(remove_duplicate=False)]
        known = {*layers, *(name for name, _ in model.named_parameters(remove_duplicate=False))}
        for name in self._importance.keys() - known:
            raise Error(f"importance: the model has no {name!r}" + nearest_names(str(name), layers))

    def _importance_of(self, slots: list[Slot]) -> Tensor | None:
        names = (name for slot in slots for name in (slot.name, slot.layer))
        return next((self._importance[name] for name in names if name in self._importance), None)

    def _check_patterns_match(self, model: nn.Module) -> None:
        modules = model.named_modules(remove_duplicate=False)
        layers = [name for name, module in modules if is_supported_layer(module)]
        for pattern in self._patterns.unused(layers):
            raise Error(
                f"layer_formats: {pattern!r} matches no layer that can be packed"
                + nearest_names(pattern, layers)
            )

    def _reason_to_keep(self, slots: list[Slot], before_loading: bool) -> str | None:
        first = slots[0]
        if isinstance(first.parameter, PackedTensor):
            return "already packed"
        if first.is_vector:
            return "a vector"
        # One slot left in float keeps the others there: packing them would make a second copy.
        for slot in slots:
            if reason := slot.obstacle(needs_values=not before_loading) or self._exclusion(slot):
                return reason if slot is first else f"tied to {slot.name}: {reason}"
        for slot in slots[1:]:
            if slot.matrix.stride() != first.matrix.stride():
                return f"tied to {slot.name}, which reads it transposed"
        return None

    def _decide(self, slots: list[Slot], matrix: Matrix, place: Place) -> Decision:
        named = self._named_format(slots)
        choice = Choice(named) if named else choose(self._mixture, matrix, place)
        if (requested := choice.format) is None:
            return Decision(slots, reason=choice.reason)
        decision = Decision(
            slots,
            requested,
            requested,
            pruning=self._pruning,
            importance=self._importance_of(slots),
            is_named=bool(named),
            more_bits=choice.reason,
            is_forced=bool(named) or self._mixture.is_pure,
        )
        if requested == SPARSE and is_table(slots) and not named:
            reason = "an embedding, which pruning would not speed up"
            return replace(decision, format="int8", reason=reason)
        if (format := fitting_format(requested, matrix.shape[-1])) == requested:
            return decision
        misfit = misfit_reason(requested, matrix.shape[-1])
        if format_info(format).bits >= 8 * slots[0].parameter.element_size():
            return Decision(slots, None, requested, f"{misfit}, nor a format that saves memory")
        return replace(decision, format=format, reason=misfit)

    def _exclusion(self, slot: Slot) -> str | None:
        if not passes_filter(self._filter, slot.layer, slot.module):
            return "excluded by the filter"
        pattern = self._first_pattern(slot)
        if pattern is not None and self._layer_formats[pattern] is None:
            return f"excluded by the pattern {pattern!r}"
        return _own_forward(slot) if pattern is None else None

    def _first_pattern(self, slot: Slot) -> str | None:
        return self._patterns.first(slot.layer)

    def _named_format(self, slots: list[Slot]) -> str | None:
        named = {
            slot.layer: self._layer_formats[pattern]
            for slot in slots
            if (pattern := self._first_pattern(slot)) is not None
        }
        if len(set(named.values())) > 1:
            choices = ", ".join(f"{layer} as {name}" for layer, name in named.items())
            raise Error(f"layer_formats: tied layers need one format, but got {choices}")
        return next(iter(named.values()), None)


def is_table(slots: Sequence[Slot]) -> bool:
    return any(isinstance(slot.module, nn.Embedding) for slot in slots)


def obstacle_to_packing(slots: Sequence[Slot]) -> str | None:
    """Why the model's own layers keep this weight in float, unless `layer_formats` names it."""
    reasons = (slot.obstacle(needs_values=False) or _own_forward(slot) for slot in slots)
    return next(filter(None, reasons), None)


def _own_forward(slot: Slot) -> str | None:
    if not slot.has_custom_forward:
        return None
    return f"{type(slot.module).__name__} has its own forward; name it in layer_formats to pack it"


def _is_matrix(slot: Slot) -> bool:
    """Those that stay as they are count too, so that each of the others keeps its place."""
    return not (slot.is_vector or nn.parameter.is_lazy(slot.parameter))


def outline(slots: list[Slot]) -> Matrix:
    first = slots[0]
    shape = tuple(first.parameter.shape)
    if is_pointwise(first.module):
        shape = shape[:2]
    elif first.transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    is_multiplied = any(isinstance(slot.module, nn.Linear) for slot in slots)
    names = tuple(slot.name for slot in slots)
    looked_up = is_table(slots)
    return Matrix(names, shape, is_pointwise(first.module), looked_up and is_multiplied, looked_up)


def _last_norm(groups: list[list[Slot]], head: Matrix) -> tuple[str, ...]:
    plain = (slot for slot, *_ in groups if type(slot.parameter) is nn.Parameter)
    return heads.last_norm({it.name: tuple(it.parameter.shape) for it in plain}, head.shape[-1])


def _checked_layer_format(pattern: object, format: str | None) -> str | None:
    if not isinstance(pattern, str):
        raise Error(f"layer_formats: a pattern must be a string, not {pattern!r}")
    try:
        return None if format is None else format_info(format).name
    except Error as error:
        raise Error(f"layer_formats[{pattern!r}]: {error}") from error
