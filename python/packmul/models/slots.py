"""Finds a model's parameters, which of them are tied, and which a packed tensor can replace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrize

from packmul import PackedTensor
from packmul._base.internals import buffers_of, parameters_of
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul.models import layers


@dataclass(frozen=True, eq=False)
class Slot:
    """One place where a module holds a parameter or a buffer."""

    layer: str
    module: nn.Module
    attribute: str
    parameter: torch.Tensor

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.attribute}" if self.layer else self.attribute

    @property
    def is_buffer(self) -> bool:
        return self.attribute in buffers_of(self.module)

    @property
    def transposed(self) -> bool:
        """Whether the layer keeps its matrices as [in, out]."""
        return self.is_layer_weight and layers.is_transposed(self.module)

    @property
    def matrix(self) -> torch.Tensor:
        """The weight as [out, in], or experts as [experts, out, in]."""
        return self.as_matrix(self.parameter.detach())

    @property
    def rows(self) -> torch.Tensor:
        return self.as_rows(self.parameter.detach())

    @property
    def is_layer_weight(self) -> bool:
        return self.attribute in layers.weight_names(self.module)

    @property
    def is_vector(self) -> bool:
        """Biases and norm weights: no format is meant for them."""
        if nn.parameter.is_lazy(self.parameter):
            return self.attribute == "bias"
        return self.parameter.dim() < 2

    def as_matrix(self, values: torch.Tensor) -> torch.Tensor:
        """A view of values with the parameter's shape, whose rows run along the layer's inputs."""
        if layers.is_pointwise(self.module):
            return values.flatten(1)
        return values.mT if self.transposed else values

    def as_rows(self, values: torch.Tensor) -> torch.Tensor:
        """What blocks run along. Unlike `as_matrix`, it makes one row of a convolution's filter."""
        return values.flatten(1) if layers.is_convolution(self.module) else self.as_matrix(values)

    def from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        """Undoes `as_matrix` and `as_rows`."""
        if layers.is_convolution(self.module):
            return matrix.view(self.parameter.shape)
        return matrix.mT if self.transposed else matrix

    def restore(self) -> None:
        """Puts the tensor back, past any hook that might refuse it."""
        held = buffers_of(self.module) if self.is_buffer else parameters_of(self.module)
        held[self.attribute] = self.parameter

    def obstacle(self, *, needs_values: bool = True) -> str | None:
        """Why a packed tensor cannot take this parameter's place, if it cannot."""
        module, parameter = self.module, self.parameter
        if isinstance(module, parametrize.ParametrizationList) or (
            layers.is_supported_layer(module) and self.attribute.startswith("weight_")
        ):
            return "parametrized: the layer computes its weight from it"
        if not self.is_layer_weight:
            return layers.convolution_obstacle(module) or (
                f"not the weight of a layer with a fused product (held by {type(module).__name__})"
            )
        if nn.parameter.is_lazy(parameter):
            return "not initialized yet"
        if type(parameter) is not nn.Parameter:
            return f"a tensor subclass ({type(parameter).__name__})"
        if parameter.is_meta and needs_values:
            return "on the meta device, with no values"
        if parameter.dtype not in DTYPES:
            return f"{parameter.dtype} is not float32, bfloat16 or float16"
        if parameter.layout != torch.strided or parameter.dim() != layers.weight_dimensions(module):
            return "not a dense matrix"
        if parameter.numel() == 0:
            return "empty"
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            return "max_norm rewrites its rows on each lookup"
        return None


def check_is_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"{operation} needs a torch.nn.Module, not {type(model).__name__}")


def find_tied_slots(model: nn.Module) -> list[list[Slot]]:
    """Every parameter of the model, as the list of slots that share its values."""
    return _find_tied(model, nn.Module.named_parameters)


def find_tied_buffers(model: nn.Module) -> list[list[Slot]]:
    return _find_tied(model, nn.Module.named_buffers)


def slots_by_name(model: nn.Module) -> dict[str, Slot]:
    """Of every parameter and buffer."""
    return {
        it.name: it
        for slots in (*find_tied_slots(model), *find_tied_buffers(model))
        for it in slots
    }


def install(replacements: Mapping[Slot, torch.Tensor]) -> None:
    """Gives each slot its tensor, or on any failure none."""
    try:
        for slot, tensor in replacements.items():
            try:
                setattr(slot.module, slot.attribute, tensor)
            except Exception as error:
                raise Error(f"cannot replace {slot.name}: {error}") from error
    except BaseException:
        for slot in replacements:
            slot.restore()
        raise


def is_table(slots: Iterable[Slot]) -> bool:
    return any(isinstance(slot.module, nn.Embedding) for slot in slots)


def unpack_weights(model: nn.Module, dtype: torch.dtype | str | None = None) -> None:
    """transformers passes its configuration's dtype, which saving has turned into a name."""
    as_type = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    for slots in find_tied_slots(model):
        made: dict[tuple[int, ...], nn.Parameter] = {}
        for slot in slots:
            if isinstance(weight := slot.parameter, PackedTensor):
                if weight.stride() not in made:
                    made[weight.stride()] = nn.Parameter(weight.dequantize(as_type).contiguous())
                setattr(slot.module, slot.attribute, made[weight.stride()])


def stored_bytes(parameter: torch.Tensor) -> int:
    if isinstance(parameter, PackedTensor):
        return parameter.nbytes
    if nn.parameter.is_lazy(parameter):
        return 0
    return parameter.numel() * parameter.element_size()


def _find_tied(
    model: nn.Module, named_tensors: Callable[..., Iterable[tuple[str, torch.Tensor]]]
) -> list[list[Slot]]:
    groups: dict[Hashable, list[Slot]] = {}
    for layer, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in named_tensors(module, recurse=False, remove_duplicate=False):
            groups.setdefault(_identity(tensor), []).append(Slot(layer, module, attribute, tensor))
    return list(groups.values())


def _identity(parameter: torch.Tensor) -> Hashable:
    """Equal for parameters over the same memory, even if one is the other's transpose."""
    is_packed = isinstance(parameter, PackedTensor)
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    if not (is_plain or is_packed) or parameter.data_ptr() == 0:
        return id(parameter)
    axes = tuple(sorted(zip(parameter.shape, parameter.stride(), strict=True)))
    place = parameter.device, parameter.data_ptr(), parameter.dtype, axes
    if isinstance(parameter, PackedTensor):
        # The same bytes may stand for other values: with another scale, delta or adapters.
        parts = tuple(part.data_ptr() for part in parameter._storage.parts().values())
        return place, parameter.storage_offset(), parameter.scale, parts
    return place


def release_checkpoint(model: nn.Module) -> None:
    """Copies what stayed in float: one bias left in a mapped file keeps all of it mapped."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (nn.Parameter, torch.Tensor) and tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()
