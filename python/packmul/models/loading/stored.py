"""A file's tensors as promises: names and shapes can be checked before any data is read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from packmul import Error, PackedTensor
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.writing import scale_name_of
from packmul.models.slots import Slot, find_tied_slots
from packmul.tensor.state import to_state

DIFFUSION_PREFIX = "model.diffusion_model."


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Where one of a model's tensors comes from."""

    stored_name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def then(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] = ()) -> StoredTensor:
        """This tensor after a change, which gives it `shape` or keeps its own."""
        return StoredTensor(self.stored_name, shape or self.shape, lambda: change(self.read()))


def file_sources(tensors: Checkpoint, wanted: Collection[str]) -> dict[str, StoredTensor]:
    """The tensors that belong to a model with the `wanted` names, their scales applied."""
    sources = {
        name: StoredTensor(
            name, tuple(tensors.info(name).shape), partial(tensors.__getitem__, name)
        )
        for name in tensors
    }
    if has_diffusion_prefix(sources) and not has_diffusion_prefix(wanted):
        # The others belong to text encoders and autoencoders that share the file.
        sources = {
            name.removeprefix(DIFFUSION_PREFIX): source
            for name, source in sources.items()
            if name.startswith(DIFFUSION_PREFIX)
        }
    for name, weight in list(sources.items()):
        scale_name = scale_name_of(name)
        hint = sources.get(hint_name := scale_name.removesuffix("scale") + "input_scale")
        if hint is not None and hint_name not in wanted and _is_scale_of(hint, weight):
            # It tells a GPU how to round activations, and is no part of the product.
            del sources[hint_name]
        scale = sources.get(scale_name)
        if scale is not None and scale_name not in wanted and _is_scale_of(scale, weight):
            sources[name] = weight.then(partial(_scaled, sources.pop(scale_name)))
    return sources


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """Whether the two are stored alike. Neither is expanded to find out."""
    if first is second:
        return True
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not isinstance(first, PackedTensor) or not isinstance(second, PackedTensor):
        return type(first) is type(second) and torch.equal(first, second)
    if (first.format, first.scale) != (second.format, second.scale):
        return False
    (header, parts), (other_header, other_parts) = to_state(first), to_state(second)
    if header != other_header or parts.keys() != other_parts.keys():
        return False
    return all(torch.equal(part, other_parts[name]) for name, part in parts.items())


def has_diffusion_prefix(names: Iterable[str]) -> bool:
    """Whether they are of a whole checkpoint, with the diffusion model as one part."""
    return any(name.startswith(DIFFUSION_PREFIX) for name in names)


def _is_scale_of(scale: StoredTensor, weight: StoredTensor) -> bool:
    is_per_expert = len(weight.shape) == 3 and scale.shape == weight.shape[:1]
    return len(weight.shape) >= 2 and (prod(scale.shape) == 1 or is_per_expert)


def _scaled(scale: StoredTensor, weight: Tensor) -> Tensor:
    factors = scale.read().float().reshape(-1)
    if not factors.isfinite().all():
        raise Error(f"its scale {scale.stored_name!r} is not finite")
    if not isinstance(weight, PackedTensor):
        return weight * factors.view(-1, *[1] * (weight.ndim - 1))
    if len(factors.unique()) > 1:
        raise Error(
            f"{scale.stored_name!r} gives each expert a scale of its own, and a packed weight "
            "has only one"
        )
    return weight.scaled(float(factors[0]))


def as_in_float_model(
    model: nn.Module, sources: Mapping[str, StoredTensor], tensors: PublishedCheckpoint
) -> dict[str, StoredTensor]:
    """Another tool's layers differ from the float ones that they replaced."""
    slots = {slot.name: slot for slots in find_tied_slots(model) for slot in slots}
    result = {}
    for name, source in sources.items():
        if not is_spare_bias(source.stored_name, slots.get(name), tensors):
            is_turned = is_stored_transposed(source.stored_name, slots.get(name), tensors)
            result[name] = source.then(Tensor.t, source.shape[::-1]) if is_turned else source
    return result


def is_spare_bias(name: str, slot: Slot | None, tensors: PublishedCheckpoint) -> bool:
    """AutoGPTQ gives one of zeros to each layer that had none."""
    layer, _, role = name.rpartition(".")
    is_bias = role == "bias" and tensors.is_quantized(f"{layer}.weight")
    return slot is None and is_bias and not tensors[name].any()


def is_stored_transposed(name: str, slot: Slot | None, tensors: PublishedCheckpoint) -> bool:
    """Most tools store a Conv1D's weight as a Linear's."""
    is_matrix = tensors.is_quantized(name) and len(tensors.info(name).shape) == 2
    return bool(slot and slot.transposed and is_matrix and tensors.transposes_conv1d)
