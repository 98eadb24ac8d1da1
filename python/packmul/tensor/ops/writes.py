"""The writes after which a tensor still has its blocks. For the others, see `fallback`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from packmul._base.formats import dense_format
from packmul._base.tensors import DTYPES, cpu_values, gather_columns, has_values
from packmul._base.warnings import DeltaWarning, is_loading_state_dict, user_call
from packmul._native import Error
from packmul._storage import near_grid, tensor_scales
from packmul._storage.additions import Additions
from packmul._storage.geometry import Geometry
from packmul._storage.operators import can_use_kernels
from packmul._storage.storage import Storage
from packmul.tensor.ops import deltas
from packmul.tensor.ops.fallback import check_is_not_traced, fall_back, run_densely
from packmul.tensor.ops.joins import in_order
from packmul.tensor.ops.table import implements
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten


@implements(aten.add_.Tensor, aten.add_.Scalar)
def add_(target: Tensor, other: Tensor | float, alpha: float = 1) -> Any:
    if not isinstance(target, PackedTensor):
        return NotImplemented
    if _takes_values("add_", target):
        target._storage.check_is_private("add_")
        change = deltas.checked_change("add_", target, fall_back("add_", _as_tensor(other)))
        deltas.add(target, change if alpha == 1 else change.float() * alpha)
    return target


@implements(aten.sub_.Tensor, aten.sub_.Scalar)
def sub_(target: Tensor, other: Tensor | float, alpha: float = 1) -> Any:
    return add_(target, other, -alpha)


@implements(aten.copy_.default)
def copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Any:
    """A packed source brings its own format, so nothing is lost. Any other is quantized."""
    if not isinstance(target, PackedTensor):
        return NotImplemented
    storage, view, source = target._storage, target._geometry, _as_tensor(source)
    try:
        source = source.expand(target.shape)
    except RuntimeError:
        raise Error(f"copy_: cannot copy {list(source.shape)} into {list(target.shape)}.") from None
    is_packed = isinstance(source, PackedTensor)
    if _is_same_view(source, target) or not _takes_values("copy_", target, reads=False):
        return target
    if source.is_meta:
        raise Error("copy_: the source is on meta and has no data.")
    if storage.receive(view, source):
        return target
    order = view.memory_order()
    if not storage.is_filled_by(view.permuted(order)):
        if (spliced := _spliced(target, source)) is None:
            return NotImplemented
        storage.write("copy_", spliced)
    elif not is_packed and (_is_merge(target) or _is_fine_tune(target, source)):
        storage.check_is_private("copy_")
        deltas.assign(
            target, deltas.checked_change("copy_", target, source.to(target.device, target.dtype))
        )
    elif is_packed or not _holds(target, source):
        # A checkpoint's floats are close to the weight too, if it was quantized from them.
        if not is_packed and (storage.was_computed_with or not is_loading_state_dict()):
            _warn_of_small_change(target, source)
        storage.write("copy_", _stored_like(source.permute(order), storage).to(target.device))
    return target


@implements(aten.detach_.default)
def detach_(tensor: PackedTensor) -> PackedTensor:
    return tensor


@implements(aten.native_batch_norm.default)
def batch_norm(*args: Any) -> Any:
    """In training it writes to the running statistics, which its schema does not say."""
    written = args[3:5] if args[5] else ()
    return run_densely("batch_norm", aten.native_batch_norm.default, args, {}, written)


def _takes_values(operation: str, target: PackedTensor, reads: bool = True) -> bool:
    if target.device.type == "meta" or 0 in target.shape:
        return False
    check_is_not_traced(operation)
    if reads:
        target._storage.operand(operation)
    return True


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def _is_same_view(source: Tensor, target: PackedTensor) -> bool:
    """As in `w[rows] += change`, which ends by assigning the view to itself."""
    if not isinstance(source, PackedTensor):
        return False
    return source._storage is target._storage and source._geometry == target._geometry


def _is_merge(target: PackedTensor) -> bool:
    """PEFT merges by `w.data.copy_(f(w.data))`. OFT's f is a product, which leaves no mark."""
    return target._is_data and (target._storage.was_computed_with or user_call().package == "peft")


def _is_fine_tune(target: PackedTensor, values: Tensor) -> bool:
    """`w.copy_(w + up @ down)`, or `load_state_dict` with the floats of such a merge."""
    storage = target._storage
    may_be = storage.was_computed_with or is_loading_state_dict()
    if target.ndim < 2 or not (may_be and has_values(values)):
        return False
    rows = near_grid.middle_rows(values.permute(target._geometry.memory_order()).flatten(0, -2))
    return near_grid.find_delta(rows.detach().to("cpu", torch.float32), storage.format) is not None


def _warn_of_small_change(target: PackedTensor, values: Tensor) -> None:
    """`w.copy_(w + delta)` looks like a merge, and quantizing would spoil it unnoticed."""
    if not (can_use_kernels(target._storage) and has_values(values) and target.ndim):
        return
    row = len(target) // 2  # an embedding's first is often the padding token's zeros
    old = target._storage.values("copy_", target._geometry.selected(row), torch.float32)
    if (values[row].to(old) - old).norm() < old.norm() / 2:
        message = (
            f"copy_ quantizes values that are close to this {target.format} {list(target.shape)}, "
            "which loses most of a small change. Use += or assign to .data to keep it."
        )
        warnings.warn(message, DeltaWarning, stacklevel=user_call().level)


def _holds(target: PackedTensor, values: Tensor) -> bool:
    """Quantizing a weight's own values again would change them. Most others differ at once."""
    storage, view = target._storage, target._geometry
    if not (can_use_kernels(storage) and has_values(values)):
        return False
    if not view.shape or values.dtype not in DTYPES:
        return False
    pairs = (view.selected(0), values[0]), (view, values)
    return all(
        torch.equal(storage.values("copy_", part, new.dtype), new.to(storage.device))
        for part, new in pairs
    )


def _stored_like(source: Tensor, storage: Storage) -> Storage:
    if isinstance(source, PackedTensor):
        if source._storage.is_filled_by(source._geometry):
            return source._storage
        if (ordered := in_order(source)) is not None:
            return ordered._storage
        source = fall_back("copy_", source, torch.float32)
    values = source.to("cpu", source.dtype if source.dtype in DTYPES else torch.float32)
    values = cpu_values("copy_", "the source", values).reshape(storage.rows, storage.columns)
    if (scale := storage.input_scale) is not None:
        scale = scale.cpu()
        values = (values.reshape(-1, len(scale)) * scale).view(values.shape)
    if (order := storage.input_order) is not None:
        order = order.cpu()
        values = gather_columns(values.reshape(-1, len(order)), order).view(values.shape)
    weight = tensor_scales.quantized(values, storage.format)
    return Storage.of_weight(weight, Additions(input_scale=scale, input_order=order).or_none())


def _spliced(target: PackedTensor, source: Tensor) -> Storage | None:
    """The target's storage with some blocks replaced by the source's, if they are alike."""
    storage, format = target._storage, target._storage.format
    if not isinstance(source, PackedTensor) or source.scale != storage.scale:
        return None
    if dense_format(source._storage.format) != dense_format(format):
        return None
    order = target._geometry.memory_order()
    place, size = _place_of_blocks(storage, target._geometry.permuted(order))
    new = source._storage.blocks("copy_", source._geometry.permuted(order))
    if place is None or new is None or storage.additions or source._storage.additions:
        return None
    blocks = storage.blocks("copy_", Geometry.contiguous((storage.rows, storage.columns)))
    assert blocks is not None
    bytes_at = place.in_bytes(size)
    blocks.as_strided(*bytes_at).copy_(new.view(bytes_at.shape))
    return Storage.of_rows(blocks, storage.header, storage.device)


def _place_of_blocks(storage: Storage, view: Geometry) -> tuple[Geometry | None, int]:
    """Where the view's blocks lie, and their size. Without even blocks, a row is one."""
    if (even := storage.family.even_block(storage.columns)) is not None:
        return view.in_blocks(even[0]), even[1]
    has_whole_rows = view.shape[-1:] == (storage.columns,)
    place = view.in_rows(storage.columns) if has_whole_rows else None
    return place, storage.format.row_bytes(storage.columns)
