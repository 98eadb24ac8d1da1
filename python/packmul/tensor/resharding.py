"""Loading packed shards that `torch.distributed.checkpoint` cuts anew.

It pickles each shard, and loads by copying parts of those into parts of the new ones.
"""

from math import prod
from threading import Lock

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from packmul._base.formats import has_own_rows
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.tensor import pieces
from packmul.tensor.packed import PackedTensor

#: The parts that have arrived for each shard that is not yet complete.
_arrived = WeakTensorKeyDictionary()
_lock = Lock()  # some readers have threads


class _Receiver(Storage):
    """Reads as a shard does. What is copied into it is one of the parts that fill the shard."""

    __slots__ = ("shard",)

    def __init__(self, shard: PackedTensor) -> None:
        own = shard._storage
        super().__init__(own.tiles, own.header, own.weight, own.additions)
        self.shard = shard

    def receive(self, view: Geometry, source: Tensor) -> bool:
        with _lock:
            _receive(self.shard, view, source)
        return True


def receiver(shard: PackedTensor, index: object = None) -> PackedTensor:
    return PackedTensor._wrap(_Receiver(shard), shard._geometry, shard.dtype)


PackedTensor.__get_tensor_shard__ = receiver  # type: ignore[attr-defined]


def _receive(shard: PackedTensor, view: Geometry, source: Tensor) -> None:
    storage = shard._storage
    is_all = view.shape == shard.shape and _fills_its_storage(shard)
    if is_all and (not isinstance(source, PackedTensor) or _fills_its_storage(source)):
        shard.detach().copy_(source)
        return
    if isinstance(source, PackedTensor):
        part = pieces.own_copy(source)
    else:
        part = _quantized(source, shard, view)
    parts: dict[Geometry, PackedTensor] = _arrived.pop(shard, {})
    parts[view] = part
    storage.write("load", pieces.placed(storage, view, part))
    if sum(prod(place.shape) for place in parts) < shard.numel():
        _arrived[shard] = parts
    elif len(parts) > 1:
        for place, one in parts.items():
            pieces.check_holds(storage, place, one)


def _fills_its_storage(tensor: PackedTensor) -> bool:
    view = tensor._geometry
    return tensor._storage.is_filled_by(view.permuted(view.memory_order()))


def _quantized(values: Tensor, shard: PackedTensor, view: Geometry) -> PackedTensor:
    part = pieces.own_copy(PackedTensor._wrap(shard._storage, view, shard.dtype).base())
    shares_scales = has_own_rows(part._storage.format) and (
        part._storage.columns != shard._storage.columns
    )
    if shares_scales or not _fills_its_storage(part):
        raise Error(
            f"load: floats of shape {list(values.shape)} are not whole blocks of the "
            f"{pieces.describe(shard)} that is to hold them. Load them into the float model, and "
            "quantize that."
        )
    zeros = part._storage.zeros(part.device)
    zeros.additions = part._storage.additions
    part = PackedTensor._wrap(zeros, part._geometry, part.dtype)
    part.copy_(values)
    return part
