"""A packed tensor as it is stored: a versioned header, public bytes and any additions."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from packmul._base.state_versions import check_version
from packmul._native import Error, Format
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry, Rectangle
from packmul._storage.storage import Header, Storage, checked_scale
from packmul.devices import cpu
from packmul.tensor.packed import COMPUTE_TYPES, PackedTensor

_TYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in COMPUTE_TYPES}

# Whoever saves or loads keeps each tensor of blocks alive until it has finished.
_being_saved = WeakTensorKeyDictionary()
_being_loaded = WeakTensorKeyDictionary()


def to_state(tensor: PackedTensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A header that JSON can hold, and plain tensors, which are the same for tied weights."""
    storage = tensor._storage
    rectangle, geometry, additions = storage.crop(tensor._geometry)
    header = {
        "version": _oldest_version_for(storage),
        "format": storage.format.name,
        "rows": rectangle.rows,
        "columns": rectangle.columns,
        "scale": tensor.scale,
        "geometry": [list(geometry.shape), list(geometry.strides), geometry.offset],
        "dtype": str(tensor.dtype).removeprefix("torch."),
    }
    tensors = {"blocks": _blocks_to_save(storage, rectangle)}
    if additions is not None:
        header |= {"adapters": list(map(list, additions.terms)), "noise": additions.noise}
        is_cropped = additions is not storage.additions
        for name, part in additions.parts().items():
            tensors[name] = (
                part.clone(memory_format=torch.contiguous_format) if is_cropped else part
            )
    return header, tensors


def from_state(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device | None = None
) -> PackedTensor:
    """On that device, or else on that of the blocks."""
    check_version(header.get("version"))
    try:
        rows, columns, (shape, strides, offset) = (
            header[k] for k in ("rows", "columns", "geometry")
        )
        geometry = Geometry(tuple(shape), tuple(strides), offset)
        terms = tuple((str(name), rank) for name, rank in header.get("adapters", ()))
        counts = rows, columns, offset, *shape, *strides, *(rank for _, rank in terms)
        additions = Additions.of_parts(tensors, terms, float(header.get("noise", 0)))
        format, scale, blocks = Format(header["format"]), header["scale"], tensors["blocks"]
        dtype = _TYPES_BY_NAME[header["dtype"]]
    except Error:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"load: a packed tensor's description is damaged: {error!r}") from error
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**62 for n in counts):
        raise Error(f"load: a packed tensor of {rows!r} x {columns!r} cannot have {geometry}.")
    if blocks.dtype != torch.uint8:
        raise Error(f"load: a packed tensor's blocks must be uint8, not {blocks.dtype}.")
    if unused := set(tensors) - {"blocks", *(additions.parts() if additions else ())}:
        raise Error(f"load: a packed tensor's description does not mention {sorted(unused)}.")
    device = device or blocks.device
    storage = _storage_of(blocks, (format, rows, columns, checked_scale("load", scale)), device)
    if additions is not None:
        additions.check("load", rows * columns)
        storage.additions = additions.mapped(lambda part: part.to(device))
    return PackedTensor._wrap(storage, geometry, dtype)


def _reduce(tensor: PackedTensor, protocol: object) -> tuple[Any, ...]:
    header, tensors = to_state(tensor)
    if tensor.device != tensors["blocks"].device:
        # The blocks stay on the CPU. This comes back on the device, or where `map_location` says.
        tensors["place"] = torch.zeros(1, dtype=torch.uint8, device=tensor.device)
    state = {"requires_grad": tensor.requires_grad, "attributes": tensor._foreign_attributes()}
    return rebuild, (header.pop("version"), header | tensors | state)


def rebuild(version: int, state: dict[str, Any]) -> PackedTensor:
    check_version(version)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    device = tensors.pop("place").device if "place" in tensors else None
    tensor = from_state({**state, "version": version}, tensors, device)
    tensor.__dict__ = state["attributes"] | tensor.__dict__
    tensor.requires_grad_(state["requires_grad"])
    return tensor


rebuild.__module__ = "packmul._unpickling"  # as saved files name it
PackedTensor.__reduce_ex__ = _reduce  # type: ignore[assignment]


def _oldest_version_for(storage: Storage) -> int:
    if storage.input_order is not None:
        return 5
    return 3 if storage.input_scale is None else 4


def _blocks_to_save(storage: Storage, rectangle: Rectangle) -> Tensor:
    if storage.device.type == "meta":
        size = rectangle.rows * storage.format.row_bytes(rectangle.columns)
        if storage.format.is_sparse:
            size = storage.tiles.numel() * rectangle.rows // max(1, storage.rows)
        return torch.empty(size, dtype=torch.uint8, device="meta")
    saved = _being_saved.setdefault(storage.tiles, WeakValueDictionary())
    blocks: Tensor | None = saved.get(key := (storage.header, rectangle))
    if blocks is None:
        blocks = saved[key] = cpu.to_blocks(storage.readable("save").slice(*rectangle))
    return blocks


def _storage_of(blocks: Tensor, header: Header, device: torch.device) -> Storage:
    """Blocks that were written once become one set of tiles again."""
    if blocks.is_meta:
        return Storage.of_tiles(blocks, header)
    loaded: dict[object, Storage] = _being_loaded.setdefault(blocks, {})
    if (key := (header, device)) not in loaded:
        weight = cpu.from_blocks(blocks.cpu().reshape(-1).numpy(), *header[:3])
        loaded[key] = Storage.of_weight(weight.scaled(header[3]), None, device)
    return loaded[key].duplicate()
