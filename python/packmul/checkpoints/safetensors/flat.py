"""Between state dicts with packed weights and the plain tensors that a file can hold."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from packmul._base.errors import prefixed
from packmul._base.internals import cdata_of
from packmul._base.tensors import cpu_values
from packmul._native import Error
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.safetensors.table import KINDS
from packmul.checkpoints.writing import unwrapped
from packmul.tensor import PackedTensor
from packmul.tensor.state import from_state, to_state


def flatten(state_dict: Mapping[str, Tensor], *, share: bool = True) -> dict[str, Tensor]:
    """Contiguous tensors that share no memory. With `share`, what is tied is in it once."""
    flattener = _Flattener(share)
    for name, tensor in state_dict.items():
        if not isinstance(name, str):
            raise Error(f"a tensor's name must be a string, not {name!r}.")
        if not isinstance(tensor, Tensor):
            raise Error(f"{name!r} must be a tensor, not {type(tensor).__name__}.")
        with prefixed(f"tensor {name!r}: "):
            flattener.add(name, unwrapped(tensor))
    return flattener.tensors


def has_packed(state_dict: Mapping[str, object]) -> bool:
    return any(isinstance(value, PackedTensor) for value in state_dict.values())


def unflatten(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `flatten`. No packed weight keeps memory of `tensors`, which may be a mapped file."""
    found = layout.find_tensors(tensors, lambda key: tensors[key].cpu().numpy().tobytes())
    made: dict[int, Tensor] = {}
    for name, stored in found.items():
        if id(stored) not in made:
            parts = {
                part: tensors[key].clone() if layout.is_reserved(key) else tensors[key]
                for part, key in stored.keys.items()
            }
            made[id(stored)] = assemble(name, stored, parts)
    return {name: made[id(stored)] for name, stored in found.items()}


def assemble(name: str, stored: layout.Stored, parts: dict[str, Tensor]) -> Tensor:
    if stored.header is None:
        return parts["values"]
    with prefixed(f"tensor {name!r}: "):
        return from_state(stored.header, parts)


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, of which a write to one shows in the other."""
    is_packed = isinstance(tensor, PackedTensor)
    memory = id(tensor._storage) if is_packed else cdata_of(tensor.untyped_storage())  # type: ignore[attr-defined]
    view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    return is_packed, memory, tensor.dtype, view


class _Flattener:
    def __init__(self, share: bool) -> None:
        self._share = share
        self.tensors: dict[str, Tensor] = {}
        # With the tensor, which a lazy mapping would free, and whose address would then recur.
        self._owners: dict[Hashable, tuple[str, Tensor]] = {}
        self._keys_of_parts: dict[int, tuple[str, Tensor]] = {}
        self._used_memory: set[int] = set()

    def add(self, name: str, tensor: Tensor) -> None:
        _check_storable(name, tensor)
        if not self._share:
            self._owners.clear()
            self._keys_of_parts.clear()
        owner, _ = self._owners.setdefault(identity(tensor), (name, tensor))
        if owner != name:
            self._describe(name, layout.describe_tie(owner))
        elif isinstance(tensor, PackedTensor):
            self._add_packed(name, tensor)
        else:
            self._put(name, cpu_values("save", "it", tensor.cpu()))

    def _add_packed(self, name: str, weight: PackedTensor) -> None:
        header, parts = to_state(weight)
        keys = {}
        for part, values in parts.items():
            own = name + layout.PART_SUFFIXES[part]
            keys[part], _ = self._keys_of_parts.setdefault(id(values), (own, values))
            if keys[part] == own:
                self._put(own, values.cpu())
        self._describe(name, layout.describe_weight(name, header, keys))

    def _describe(self, name: str, text: bytes) -> None:
        if len(text) > layout.LONGEST_DESCRIPTION:
            raise Error(f"its description is longer than {layout.LONGEST_DESCRIPTION} bytes.")
        self.tensors[name + layout.SUFFIX] = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    def _put(self, key: str, values: Tensor) -> None:
        values = values.detach().resolve_conj().resolve_neg().contiguous()
        if values.untyped_storage().data_ptr() in self._used_memory:
            values = values.clone()
        self._used_memory.add(values.untyped_storage().data_ptr())
        self.tensors[key] = values


def _check_storable(name: str, tensor: Tensor) -> None:
    if layout.is_reserved(name) or name == "__metadata__":
        raise Error("the file's layout reserves this name.")
    if tensor.is_meta:
        raise Error("it is on meta, and has no data.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error("it is sparse or nested, and safetensors holds only dense tensors.")
    if str(tensor.dtype) not in KINDS:
        raise Error(f"it is {tensor.dtype}, which safetensors lacks.")
