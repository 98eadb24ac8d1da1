"""Packed weights that DDP, a DTensor or a distributed checkpoint moves. They travel as pickles.

PyTorch would give each a dense tensor of the same shape and fill that, or pad the shards to one
size and exchange their memory.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from inspect import getmodule
from itertools import chain, pairwise
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packmul._base.formats import has_own_rows
from packmul._base.internals import LOCAL_TENSOR
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.blocks import matrix_shape
from packmul.tensor import PackedTensor, pieces
from packmul.tensor.ops.fallback import fall_back
from packmul.tensor.ops.views import swapped


def broadcast_coalesced(
    original: Callable[..., None],
    process_group: Any,
    tensors: Sequence[Tensor],
    buffer_size: int,
    src: int = 0,
) -> None:
    for tensor in tensors:
        if isinstance(tensor, PackedTensor):
            received = broadcast(tensor, process_group, src)
            if process_group.rank() != src:
                tensor.detach().copy_(received)
    if dense := [tensor for tensor in tensors if not isinstance(tensor, PackedTensor)]:
        original(process_group, dense, buffer_size, src)


def broadcast(tensor: PackedTensor, group: Any, source: int) -> PackedTensor:
    """The source rank's tensor. It travels as its public bytes."""
    message: list[Any] = [tensor.detach()]
    dist.broadcast_object_list(message, group=group, group_src=source)
    received: PackedTensor = message[0].to(tensor.device)
    return received


def offload_tensor(
    original: Callable[..., Tensor], self: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if isinstance(x, PackedTensor):
        return x.detach().to("cpu", copy=True)
    return original(self, x, *args, **kwargs)


def broadcast_tensors(
    original: Callable[..., None],
    full_state_dict: dict[str, Any],
    local_state_dict: dict[str, Any],
    keys: list[str],
    device: torch.device,
    pg: Any = None,
) -> None:
    module: Any = getmodule(original)
    # Only the targets are known to all ranks.
    packed = [key for key in keys if _is_packed(local_state_dict.get(key))]
    for key in packed:
        message = [full_state_dict[key].detach() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(message, 0, pg)
        module._distribute_state_dict({key: message[0]}, local_state_dict, device, pg)
    if dense := [key for key in keys if key not in packed]:
        original(full_state_dict, local_state_dict, dense, device, pg)


def _is_packed(value: object) -> bool:
    return isinstance(getattr(value, LOCAL_TENSOR, value), PackedTensor)


def _if_packed(ours: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(ours)
    def choose(
        original: Callable[..., Tensor], placement: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        is_packed = len(args) > 1 and isinstance(args[0], PackedTensor)
        if is_packed and args[1].get_coordinate() is not None:
            return ours(original, placement, *args, **kwargs)
        return original(placement, *args, **kwargs)

    return choose


@_if_packed
def scatter(
    _: Any, self: Any, tensor: PackedTensor, mesh: Any, mesh_dim: int, src_data_rank: int | None = 0
) -> Tensor:
    _check_can_be_cut(tensor, self.dim)
    ranks, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    chunks = _chunks(0, tensor.shape[self.dim], ranks)
    parts: list[Any] = [tensor.detach().narrow(self.dim, *chunk) for chunk in chunks]
    own = parts[rank]
    if src_data_rank is not None and not tensor.is_meta:
        sent = [pieces.own_copy(part) for part in parts] if rank == src_data_rank else None
        received: list[Any] = [None]
        group = mesh.get_group(mesh_dim)
        dist.scatter_object_list(received, sent, group=group, group_src=src_data_rank)
        own = received[0].to(tensor.device)
    return pieces.own_copy(own)


@_if_packed
def gather(
    _: Any,
    self: Any,
    local_tensor: PackedTensor,
    mesh: Any,
    mesh_dim: int,
    current_logical_shape: Any,
) -> Tensor:
    received: list[Any] = [None] * mesh.size(mesh_dim)
    dist.all_gather_object(received, local_tensor.detach(), group=mesh.get_group(mesh_dim))
    parts = [shard.to(local_tensor.device) for shard in received]
    if hasattr(self, "split_factor"):  # as `scatter_strided` cut it
        runs = _runs(self, current_logical_shape, len(parts))
        by_rank = [
            part.split([length for _, length in own], self.dim)
            for part, own in zip(parts, runs, strict=True)
        ]
        parts = [*chain.from_iterable(zip(*by_rank, strict=True))]
    return _concatenated(parts, self.dim)


@_if_packed
def scatter_strided(
    _: Any, self: Any, tensor: PackedTensor, mesh: Any, mesh_dim: int, src_data_rank: int | None = 0
) -> Tensor:
    """FSDP2's cut of a dimension that tensor parallelism cuts too."""
    _check_can_be_cut(tensor, self.dim)
    whole = _of_source(tensor, mesh, mesh_dim, src_data_rank).detach()
    runs = _runs(self, tensor.shape, mesh.size(mesh_dim))[mesh.get_local_rank(mesh_dim)]
    return _concatenated([whole.narrow(self.dim, *run) for run in runs], self.dim)


def _runs(shard: Any, shape: Sequence[int], ranks: int) -> list[list[tuple[int, int]]]:
    """For each rank, the start and length of its part of each of the other mesh's shards."""
    outer = _chunks(0, shape[shard.dim], int(shard.split_factor))
    return [[_chunks(*chunk, ranks)[rank] for chunk in outer] for rank in range(ranks)]


def _chunks(start: int, length: int, count: int) -> list[tuple[int, int]]:
    edges = [min(length, index * -(-length // count)) for index in range(count + 1)]
    return [(start + first, last - first) for first, last in pairwise(edges)]


def _concatenated(parts: list[Any], dim: int) -> Tensor:
    """Packed, unless the parts were quantized apart."""
    parts = [pieces.own_copy(part) for part in [p for p in parts if p.numel()] or parts[:1]]
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    if parts[0].is_meta:
        shape = [*parts[0].shape]
        shape[dim] = sum(part.shape[dim] for part in parts)
        return pieces.zeros_like(parts[0], shape)
    try:
        return _joined(parts, dim)
    except Error:
        return torch.cat([fall_back("all_gather", part) for part in parts], dim)


@_if_packed
def replicate(
    _: Any, cls: type, tensor: PackedTensor, mesh: Any, mesh_dim: int, src_data_rank: int | None = 0
) -> Tensor:
    return _of_source(tensor, mesh, mesh_dim, src_data_rank)


def _of_source(tensor: PackedTensor, mesh: Any, mesh_dim: int, src_data_rank: int | None) -> Tensor:
    if src_data_rank is None or tensor.is_meta:
        return tensor
    return broadcast(tensor, mesh.get_group(mesh_dim), src_data_rank)


def _check_can_be_cut(tensor: PackedTensor, dim: int) -> None:
    """Otherwise each rank would hold all of the weight."""
    storage, view = tensor._storage, tensor._geometry
    steps = zip(view.shape, view.strides, strict=True)
    is_outermost = all(size == 1 or stride <= view.strides[dim] for size, stride in steps)
    if is_outermost or 0 in view.shape:
        return
    upright = (view.swapped() if pieces.is_transposed(view) else view).without_window()
    if storage.input_order is not None and view.strides[dim] == 1:
        cause = "its input order scatters each rank's channels over all groups"
    elif len(upright.shape) > 2 and view.strides[dim] != 1:
        cause = "a stack is cut between its matrices, or between their input channels"
    elif upright.strides[-2] != storage.columns:
        cause = "its blocks are not stored row by row"
    else:
        return
    raise Error(f"dimension {dim} of a {pieces.describe(tensor)} cannot be sharded: {cause}.")


def _joined(parts: list[PackedTensor], dim: int) -> PackedTensor:
    first = parts[0]
    if pieces.is_transposed(first._geometry):
        last = first.ndim - 1
        upright = _joined(
            [swapped(p) for p in parts], {last: last - 1, last - 1: last}.get(dim, dim)
        )
        return swapped(upright)
    shape = [*first.shape]
    shape[dim] = sum(part.shape[dim] for part in parts)
    view, format = Geometry.contiguous(shape), first._storage.format
    if prod(shape) % format.block_values:
        raise Error("the shards are not whole blocks.")
    sizes = matrix_shape(shape) if has_own_rows(format) else pieces.stored_sizes(first, shape)
    storage, places = Storage.of_zeros((format, *sizes, 1.0), first.device), []
    offset = 0
    for part in parts:
        places.append(Geometry(tuple(part.shape), view.strides, offset))
        storage = pieces.placed(storage, places[-1], part)
        offset += part.shape[dim] * view.strides[dim]
    for place, part in zip(places, parts, strict=True):
        pieces.check_holds(storage, place, part)
    return PackedTensor._wrap(storage, view, first.dtype)
