"""Packed weights under FSDP2. A shard is an ordinary packed tensor, whose bytes travel."""

import zlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from packmul._base.formats import dense_format, has_own_rows
from packmul._base.internals import LOCAL_TENSOR
from packmul._native import Error, Format, Weight, layouts
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Header, Operands, Storage
from packmul._storage.tiling import TILE_ROWS
from packmul.devices.weight import DeviceWeight
from packmul.integrations.distributed.collectives import broadcast
from packmul.integrations.distributed.lease import Lease, padded
from packmul.tensor import PackedTensor, pieces, resharding


class GatheredStorage(Storage):
    """A whole weight between an all-gather and the next reshard.

    Its snapshots share the lease, so a graph keeps no tiles alive, and its backward pass finds
    those that were gathered for it.
    """

    __slots__ = ("lease",)

    def __init__(self, lease: Lease[Storage], like: Storage) -> None:
        self.lease, self.device = lease, like.device
        self.was_computed_with = self.is_lookup = False
        self.follow(like)

    def follow(self, like: Storage) -> None:
        self.format, self.rows, self.columns, self.scale = like.header
        self.additions, self.kernels = like.additions, like.kernels

    @property
    def tiles(self) -> Tensor:  # type: ignore[override]
        return self.lease.get().tiles

    @property
    def weight(self) -> Weight | DeviceWeight | None:  # type: ignore[override]
        return self.lease.get().weight

    def operands(self, operation: str, matrix: Geometry) -> Operands:
        """Kept with the tiles, which they would otherwise keep alive."""
        return self.lease.get().operands(operation, matrix)

    def is_shared(self) -> bool:
        return False

    def snapshot(self) -> Storage:
        return GatheredStorage(self.lease, self)

    def check_is_private(self, operation: str) -> NoReturn:
        raise Error(
            f"{operation}: FSDP2 would lose this change to a gathered weight. Make it before "
            "fully_shard, or to the full state dict."
        )

    def take_values_of(self, other: Storage) -> None:
        self.check_is_private("writing")


class _Padding:
    """Stands for the zeros that FSDP2 copies a shard into, and of which it keeps that part.

    Only the part exists, since `_Shard` does the padding.
    """

    def __init__(self, like: PackedTensor, shape: Sequence[int]) -> None:
        self._like, self._shape, self.is_meta = like, tuple(shape), like.is_meta
        self._shard: Tensor | None = None

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        like, shape = self._like, (*self._shape[:dim], length, *self._shape[dim + 1 :])
        if self._shard is not None:
            return self._shard
        if like.shape == shape and like._storage.is_filled_by(like._geometry):
            self._shard = like.detach()
            return self._shard
        shard = self._shard = pieces.zeros_like(like, shape)
        self._like = shard  # the whole weight must not stay alive
        return resharding.receiver(shard) if length else shard

    def view(self, *shape: int) -> "_Padding":
        return self

    cpu = pin_memory = view

    def is_pinned(self) -> bool:
        return True


class _PackedPadding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.new_zeros or not isinstance(args[0], PackedTensor):
            return func(*args, **kwargs or {})
        like, shape = args
        if like.shape[1:] != shape[1:]:
            raise Error(f"fully_shard: a {pieces.describe(like)} takes only Shard(0).")
        _check_can_be_sharded(like, shape)
        return _Padding(like, shape)


def make_shard(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with _PackedPadding():
        original(*args, **kwargs)


class _Shard:
    """FSDP2 takes this for the parameter's local tensor, and calls its hooks.

    A hook on the tensor that asked for the whole shape would have to send a tensor of the shard's.
    """

    def __init__(self, shard: Any, shape: Sequence[int]) -> None:
        self._shard, self._shape = shard, shape

    def to(self, *args: Any, **kwargs: Any) -> "_Shard":
        return _Shard(self._shard.to(*args, **kwargs), self._shape)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[Any, Any]:
        """What this rank sends, and what the next hook must know."""
        shard, shape = self._shard, self._shape
        # `replicate` names a mesh over which it has not sharded.
        ranks = 1 if len(shard) == shape[0] > 1 else mesh.size()
        share = (-(-shape[0] // ranks), *shape[1:])
        like = shard
        if share[0] * (ranks - 1) >= shape[0]:
            # A checkpoint tells a rank without rows nothing of the format and the scales.
            first = broadcast(pieces.zeros_like(shard, (0, *shape[1:])), mesh.get_group(), 0)
            like = shard if len(shard) else first
        _check_can_be_sharded(like, share)
        format, additions = dense_format(like._storage.format), like._storage.additions
        rows, columns = pieces.stored_sizes(like, share)
        # Tiles can follow one another as they are, if no rank but the last has a partly filled one.
        sends_tiles = pieces.row_length(like, share) is not None and rows % TILE_ROWS == 0
        if sends_tiles:
            data = _tiles(shard, format, columns)
            size = rows // TILE_ROWS * layouts.tile_bytes(format, columns)
        else:
            data, size = _public_bytes(shard), rows * format.row_bytes(columns)
        header = format, *pieces.stored_sizes(like, shape), like.scale
        inputs = padded(data, size), _checksum(header, additions).to(shard.device)
        return inputs, (header, additions, tuple(shape), sends_tiles)

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], facts: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Lease[Storage]]] | None:
        # On one rank, an older FSDP2 passes on only the first input.
        (data, *checksums), (header, additions, shape, has_tiles) = outputs, facts
        format, rows, columns, _ = header
        if checksums and len(set(checksums[0].tolist())) > 1:
            raise Error(
                f"the shards of a {format.name} {list(shape)} differ in format, scale, input scale "
                "or input order. Every rank must start from the same packed model."
            )
        # Copies, since FSDP2 frees its buffer.
        if has_tiles:
            size = -(-rows // TILE_ROWS) * layouts.tile_bytes(format, columns)
            whole = Storage.of_tiles(data[:size].clone(), header)
        else:
            whole = Storage.of_rows(data[: rows * format.row_bytes(columns)].clone(), header)
        whole.additions = additions
        if out is None:
            storage = GatheredStorage(Lease(), whole)
        else:
            storage = getattr(out, LOCAL_TENSOR, out)._storage
            storage.follow(whole)
        storage.lease.contents = whole
        if out is not None:
            return None
        return PackedTensor._wrap(storage, Geometry.contiguous(shape), dtype), [storage.lease]

    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self) -> bool:
        return True


def local_tensor(original: Callable[[Any], object], self: Any) -> object:
    local = original(self)
    return _Shard(local, self._orig_size) if isinstance(local, PackedTensor) else local


def _check_can_be_sharded(like: PackedTensor, share: Sequence[int]) -> None:
    storage, name = like._storage, f"{like._storage.format.name} weight"
    if storage.additions is not None and storage.additions.has_changes:
        raise Error(
            f"fully_shard: a {name} with a delta or with adapters of its own cannot be sharded. "
            "Quantize it again, or keep adapters in modules, as PEFT does."
        )
    if has_own_rows(storage.format):
        is_whole = pieces.row_length(like, share) is not None
    else:
        is_whole = prod(share) % storage.format.block_values == 0
    if not is_whole or (len(share) < 2 and storage.additions is not None):
        raise Error(
            f"fully_shard: shards of shape {list(share)} would cut through the blocks of a {name}. "
            "Name it in ignored_params."
        )


def _public_bytes(shard: PackedTensor) -> Tensor:
    if 0 in shard.shape:
        return torch.empty(0, dtype=torch.uint8, device=shard.device)
    storage = shard._storage
    if not storage.is_filled_by(shard._geometry):
        zeros = pieces.zeros_like(shard, shard.shape)
        storage = pieces.placed(zeros._storage, zeros._geometry, shard)
    return pieces.all_bytes(storage)


def _tiles(shard: PackedTensor, format: Format, columns: int) -> Tensor:
    storage = shard._storage
    if storage.is_filled_by(shard._geometry) and storage.header[::2] == (format, columns):
        return storage.tiles
    header = format, shard.numel() // columns, columns, 1.0
    return Storage.of_rows(_public_bytes(shard), header).tiles


def _checksum(header: Header, additions: Additions | None) -> Tensor:
    """Of all that each rank takes from its own shard for the whole weight."""
    checksum = zlib.crc32(repr((header[0].name, *header[1:])).encode())
    for part in additions.parts().values() if additions else ():
        checksum = zlib.crc32(part.cpu().numpy().tobytes(), checksum)
    return torch.tensor([checksum], device="cpu")
