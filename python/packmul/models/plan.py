"""Decides each weight's format, or why it stays in float."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from packmul import Error, PackedTensor, format_info, quantize
from packmul.models.layers import is_supported_layer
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

LayerFormats = Mapping[str, str | None]

# Formats with short blocks that suit any model. The ternary, 1-bit, 2-bit and FP4 ones are meant
# for models trained for them, and lose far more than their size suggests.
_FALLBACKS = ("q4_0", "iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0", "f16")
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

    def pack(self, slot: Slot, values: Tensor) -> Tensor:
        """Values with the slot's shape, in blocks along the layer's inputs."""
        matrix = slot.as_matrix(values)
        if self.format == SPARSE:
            return slot.from_matrix(self.pruning.apply(matrix, self.importance))
        return slot.from_matrix(quantize(matrix, str(self.format), importance=self.importance))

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
    ) -> None:
        if importance is not None and not isinstance(importance, Mapping):
            raise Error(
                f"importance must map layers' names to tensors, not {type(importance).__name__}"
            )
        check_filter(filter)
        if layer_formats is not None and not isinstance(layer_formats, Mapping):
            raise Error(f"layer_formats must map patterns to formats, not be {layer_formats!r}")
        self._format = format_info(format).name
        self._filter = filter
        self._layer_formats = {
            pattern: _checked_layer_format(pattern, name)
            for pattern, name in (layer_formats or {}).items()
        }
        self._patterns = Patterns(self._layer_formats)
        self._importance = dict(importance or {})
        self._pruning = pruning
        if pruning.is_asked_for and SPARSE not in (self._format, *self._layer_formats.values()):
            if self._format != "int8":
                raise Error(f"pruning needs the format {SPARSE}, not {self._format}")
            self._format = SPARSE

    def plan(self, model: nn.Module, *, before_loading: bool = False) -> list[Decision]:
        """A decision for each of the model's parameters; tied ones share theirs.

        `before_loading` says that the parameters on the meta device are about to get values.
        """
        self._check_patterns_match(model)
        self._check_importance_names(model)
        return [
            replace(
                self._decide(slots, before_loading),
                importance=self._importance_of(slots),
                is_named=any(map(self._first_pattern, slots)),
            )
            for slots in find_tied_slots(model)
        ]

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

    def _decide(self, slots: list[Slot], before_loading: bool) -> Decision:
        first = slots[0]
        if isinstance(first.parameter, PackedTensor):
            return Decision(slots, reason="already packed")
        if first.is_vector:
            return Decision(slots, reason="a vector")
        # One slot left in float keeps the others there: packing them would make a second copy.
        for slot in slots:
            if reason := slot.obstacle(needs_values=not before_loading) or self._exclusion(slot):
                tie = "" if slot is first else f"tied to {slot.name}: "
                return Decision(slots, reason=tie + reason)
        for slot in slots[1:]:
            if slot.matrix.stride() != first.matrix.stride():
                return Decision(slots, reason=f"tied to {slot.name}, which reads it transposed")

        requested = self._requested_format(slots)
        is_table = any(isinstance(slot.module, nn.Embedding) for slot in slots)
        if requested == SPARSE and is_table and not any(map(self._first_pattern, slots)):
            return Decision(
                slots, "int8", requested, "an embedding, which pruning would not speed up"
            )
        row_length = first.matrix.shape[-1]
        block = format_info(requested).block_values
        if row_length % block == 0:
            return Decision(slots, requested, requested, pruning=self._pruning)
        misfit = f"rows of {row_length} do not fit {requested}'s blocks of {block}"
        fallback = nearest_format(requested, row_length)
        if fallback is None or format_info(fallback).bits >= 8 * first.parameter.element_size():
            return Decision(slots, None, requested, f"{misfit}, nor a format that saves memory")
        return Decision(slots, fallback, requested, misfit)

    def _exclusion(self, slot: Slot) -> str | None:
        if not passes_filter(self._filter, slot.layer, slot.module):
            return "excluded by the filter"
        pattern = self._first_pattern(slot)
        if pattern is not None and self._layer_formats[pattern] is None:
            return f"excluded by the pattern {pattern!r}"
        if pattern is None and slot.has_custom_forward:
            kind = type(slot.module).__name__
            return f"{kind} has its own forward; name it in layer_formats to pack it"
        return None

    def _first_pattern(self, slot: Slot) -> str | None:
        return self._patterns.first(slot.layer)

    def _requested_format(self, slots: list[Slot]) -> str:
        named = {
            slot.layer: self._layer_formats[pattern]
            for slot in slots
            if (pattern := self._first_pattern(slot)) is not None
        }
        if len(set(named.values())) > 1:
            choices = ", ".join(f"{layer} as {name}" for layer, name in named.items())
            raise Error(f"layer_formats: tied layers need one format, but got {choices}")
        return next(iter(named.values()), None) or self._format


def nearest_format(requested: str, row_length: int) -> str | None:
    """The smallest fallback that fits the rows and has no fewer bits than the requested format."""
    bits = format_info(requested).bits
    candidates = [
        info
        for info in map(format_info, _FALLBACKS)
        if info.bits >= bits and row_length % info.block_values == 0
    ]
    # Of two that are the same size, the one of the same family: iq4_nl for iq4_xs.
    family = requested.partition("_")[0]
    candidates.sort(key=lambda info: (info.bits, not info.name.startswith(family)))
    return candidates[0].name if candidates else None


def _checked_layer_format(pattern: object, format: str | None) -> str | None:
    if not isinstance(pattern, str):
        raise Error(f"layer_formats: a pattern must be a string, not {pattern!r}")
    try:
        return None if format is None else format_info(format).name
    except Error as error:
        raise Error(f"layer_formats[{pattern!r}]: {error}") from error
