"""A model in memory as the source: its parameters, as candidates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor, nn

from packmul import Error, PackedTensor
from packmul._base.errors import printable_errors
from packmul._base.tensors import FLOAT_FORMATS
from packmul._storage.near_grid import middle_rows
from packmul.models.layers import (
    has_custom_forward,
    is_convolution,
    is_pointwise,
    is_supported_layer,
)
from packmul.models.patterns import LayerFilter, nearest_names, passes_filter
from packmul.models.plan import Candidate, Decision, ModelRecipe, Use
from packmul.models.report import VECTOR
from packmul.models.slots import Slot, find_tied_slots, is_table, stored_bytes
from packmul.quantizers.fine_tunes import float32
from packmul.recipe.places import Matrix, find_places


class Interrupted(Error, KeyboardInterrupt):
    """Ctrl-C while packing. Handlers of either base class catch it."""


@dataclass(frozen=True, eq=False)
class ModelTensor(Candidate):
    values: Tensor
    """What `slot` holds, or is about to get."""
    slot: Slot

    @staticmethod
    def of(slots: Sequence[Slot]) -> ModelTensor:
        first, weight = slots[0], slots[0].parameter
        is_lazy = nn.parameter.is_lazy(weight)
        shape = (0,) if is_lazy else tuple(weight.shape)
        matrix = None if is_lazy or first.is_vector else outline(slots)
        return ModelTensor(
            first.name,
            shape if matrix is None or _has_window(first) else matrix.shape,
            format_of(weight),
            stored_bytes(weight),
            weight,
            first,
            orig_shape=shape,
            barrier=VECTOR if first.is_vector else None,
            uses=[Use(slot.name, [slot.layer], own_forward(slot)) for slot in slots],
            matrix=matrix,
            slots=slots,
        )

    def holding(self, values: Tensor, slot: Slot) -> ModelTensor:
        """With what a loader has read for one of its slots."""
        return replace(self, values=values, slot=slot, format=format_of(values))

    @property
    def has_values(self) -> bool:
        return self.size > 0 and not self.values.is_meta

    def row_length_for(self, format: str) -> int:
        return prod(self.shape[1:]) if _has_window(self.slot) else self.shape[-1]

    def sample(self, row_length: int) -> Tensor:
        return float32(middle_rows(self.whole()))

    def whole(self) -> Tensor:
        return self.slot.as_rows(self.values.detach())

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise Interrupted(f"interrupted at {self.name}") from None
        except Exception as error:
            raise Error(f"cannot pack {self.name}: {str(error) or type(error).__name__}") from error


@printable_errors()
def plan_model(
    model: nn.Module, recipe: ModelRecipe, *, before_loading: bool = False
) -> list[Decision[ModelTensor]]:
    """A decision for each of the model's parameters; tied ones share theirs.

    `before_loading` says that the parameters on the meta device are about to get values.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    known = {*modules, *(name for name, _ in model.named_parameters(remove_duplicate=False))}
    for name in recipe.importance.keys() - known:
        raise Error(f"importance: the model has no {name!r}" + nearest_names(str(name), [*modules]))
    tensors = list(map(ModelTensor.of, find_tied_slots(model)))
    # Those that stay as they are count too, so that each of the others keeps its place.
    places = find_places([tensor.matrix for tensor in tensors if tensor.matrix])
    for index, tensor in enumerate(tensors):
        barrier = tensor.barrier or _barrier(tensor.slots, recipe.filter, before_loading)
        place = places[tensor.matrix] if tensor.matrix else None
        # What a loader is about to overwrite says nothing of the weight.
        values = tensor.values.to("meta") if before_loading and not barrier else tensor.values
        tensors[index] = replace(tensor, barrier=barrier, place=place, values=values)
    decisions = recipe.plan(
        tensors, [name for name in modules if is_supported_layer(modules[name])]
    )
    if before_loading:
        return decisions
    return [recipe.fitted(it.guided_by_norm(model.get_parameter)) for it in decisions]


def _barrier(slots: Sequence[Slot], filter: LayerFilter | None, before_loading: bool) -> str | None:
    first = slots[0]
    if isinstance(first.parameter, PackedTensor):
        return "already packed"
    for slot in slots:
        reason = slot.obstacle(needs_values=not before_loading)
        if not (reason or passes_filter(filter, slot.layer, slot.module)):
            reason = "excluded by the filter"
        if reason:
            return reason if slot is first else f"tied to {slot.name}: {reason}"
        if slot.matrix.stride() != first.matrix.stride():
            return f"tied to {slot.name}, which reads it transposed"
    return None


def _has_window(slot: Slot) -> bool:
    return is_convolution(slot.module) and not is_pointwise(slot.module)


def own_forward(slot: Slot) -> str | None:
    if not has_custom_forward(slot.module):
        return None
    return f"{type(slot.module).__name__} has its own forward; name it in layer_formats to pack it"


def outline(slots: Sequence[Slot]) -> Matrix:
    first = slots[0]
    shape = tuple(first.parameter.shape)
    if is_filter := is_convolution(first.module):
        shape = shape[0], prod(shape[1:])
    elif first.transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    is_multiplied = any(isinstance(slot.module, nn.Linear) for slot in slots)
    names = tuple(slot.name for slot in slots)
    looked_up = is_table(slots)
    return Matrix(names, shape, is_filter, looked_up and is_multiplied, looked_up)


def format_of(tensor: Tensor) -> str:
    if isinstance(tensor, PackedTensor):
        return tensor._storage.format.name
    return FLOAT_FORMATS.get(tensor.dtype, "f32")
