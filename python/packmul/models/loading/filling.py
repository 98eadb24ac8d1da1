"""Gives a model new tensors: all of them, or on any failure none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from math import prod

from torch import Tensor, nn

from packmul import Error
from packmul._base.progress import progress_bar
from packmul.models.loading import buffers
from packmul.models.loading.fitting import fit, shapes_agree
from packmul.models.loading.stored import StoredTensor, have_same_values
from packmul.models.report import merge_numbered
from packmul.models.slots import Slot, find_tied_buffers, find_tied_slots, install

Conversion = Callable[[Tensor, Slot], Tensor]

_MOST_NAMES_SHOWN = 8


@dataclass(frozen=True)
class LoadReport:
    """Where a model and a file differ, under the names that `load_state_dict` gives them."""

    missing_keys: list[str]
    """The model's tensors that got no values."""
    unexpected_keys: list[str]
    """The file's tensors that were not used."""


def fill(
    model: nn.Module,
    sources: Mapping[str, StoredTensor],
    *,
    strict: bool,
    progress: bool,
    convert: Conversion | None = None,
    stored_name: Callable[[str], str] = str,
) -> LoadReport:
    """Loads each source into the tensor of that name, after `convert` has had its turn.

    `stored_name` tells what the file would call a tensor that it lacks.
    """
    groups = _tied_groups(model)
    found = [slots for slots in groups if any(slot.name in sources for slot in slots)]
    absent = [slots for slots in groups if not any(slot.name in sources for slot in slots)]
    _check_shapes((slot for slots in found for slot in slots), sources)

    lost = buffers.find_lost(model, (slot for slots in absent for slot in slots))
    computed = buffers.recompute(model, lost)
    still_lost = [place.name for place in lost if place not in computed]
    names = {slot.name for slots in found for slot in slots}
    missing = [slots[0].name for slots in absent if not buffers.is_computed(slots[0])]
    unexpected = [source.stored_name for name, source in sources.items() if name not in names]
    if strict:
        _refuse_differences([*map(stored_name, missing)], unexpected, still_lost)

    sizes = [prod(slots[0].parameter.shape) for slots in found]
    replacements: dict[Slot, Tensor] = {}
    with progress_bar("Loading", sum(sizes), progress) as bar:
        for slots, size in zip(found, sizes, strict=True):
            replacements |= _load(slots, sources, convert)
            bar.update(size)
    install(replacements)
    for place, value in computed.items():
        setattr(place.module, place.attribute, value)
    return LoadReport(missing + still_lost, unexpected)


def _tied_groups(model: nn.Module) -> list[list[Slot]]:
    groups: dict[tuple[object, ...], list[Slot]] = {}
    for index, slots in enumerate((*find_tied_slots(model), *find_tied_buffers(model))):
        for slot in slots:
            if nn.parameter.is_lazy(slot.parameter):
                raise Error(f"{slot.name} is lazy and has no shape yet; call the model once first")
            # A weight that is another's transpose needs a tensor of its own.
            groups.setdefault((index, slot.parameter.stride()), []).append(slot)
    return list(groups.values())


def _check_shapes(slots: Iterable[Slot], sources: Mapping[str, StoredTensor]) -> None:
    wrong = [
        f"tensor {source.stored_name!r} has the shape {list(source.shape)}, but {slot.name} "
        f"needs {list(slot.parameter.shape)}"
        for slot in slots
        if (source := sources.get(slot.name)) is not None
        and not shapes_agree(source.shape, slot.parameter.shape)
    ]
    if wrong:
        raise Error(wrong[0] + (f" (and {len(wrong) - 1} more differ)" if wrong[1:] else ""))


def _refuse_differences(missing: list[str], unexpected: list[str], lost: list[str]) -> None:
    causes = []
    if missing:
        causes.append(f"it lacks {len(missing)} of the model's tensors ({_some(missing)})")
    if unexpected:
        causes.append(
            f"the model has no place for {len(unexpected)} of its tensors ({_some(unexpected)})"
        )
    if lost:
        causes.append(
            f"the model computes tensors that the meta device has lost ({_some(lost)}), so build "
            "it under accelerate.init_empty_weights(), which keeps them"
        )
    if causes:
        raise Error("; ".join(causes))


def _some(names: list[str]) -> str:
    escaped = (repr(name)[1:-1] for name in names)
    shown = list(islice(merge_numbered(escaped), _MOST_NAMES_SHOWN + 1))
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (", ..." if shown[_MOST_NAMES_SHOWN:] else "")


def _load(
    slots: list[Slot], sources: Mapping[str, StoredTensor], convert: Conversion | None
) -> dict[Slot, Tensor]:
    """Tied slots share one tensor, except where the file gives them different values."""
    first, *others = (slot for slot in slots if slot.name in sources)
    current = first
    try:
        stored = sources[first.name].read()
        distinct = {first: stored}
        for current in others:
            source = sources[current.name]
            if source is not sources[first.name]:
                value = source.read()
                if not have_same_values(value, stored):
                    distinct[current] = value
        for current, value in distinct.items():
            value = value.reshape(current.parameter.shape)
            distinct[current] = fit(value if convert is None else convert(value, current), current)
    except (Error, RuntimeError) as error:
        raise Error(f"tensor {sources[current.name].stored_name!r}: {error}") from error
    return {slot: distinct.get(slot, distinct[first]) for slot in slots}
