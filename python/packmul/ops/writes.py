"""The writes after which a tensor still has its blocks. For the others, see `fallback`."""

from typing import Any

import torch
from torch import Tensor, nn

from packmul import _kernels
from packmul._native import Error
from packmul._operators import can_use_kernels
from packmul._storage import Storage
from packmul._swapping import avoid_failing_swap
from packmul._warnings import describe_size, warn_of_growth
from packmul.ops import deltas
from packmul.ops.fallback import check_is_not_traced, fall_back, run_densely
from packmul.ops.gathers import in_order
from packmul.ops.table import implements, intercepts
from packmul.tensor import COMPUTE_TYPES, PackedTensor

aten = torch.ops.aten
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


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
    is_itself = isinstance(source, PackedTensor) and (source._storage, source._geometry) == (
        storage,
        view,
    )
    if is_itself or not _takes_values("copy_", target, needs_cpu=False):
        return target
    if source.is_meta:
        raise Error("copy_: the source is on meta and has no data.")
    order = view.memory_order()
    if not storage.is_filled_by(view.permuted(order)):
        if (spliced := _spliced(target, source)) is None:
            return NotImplemented
        storage.write("copy_", spliced)
    elif storage.was_computed_with and not is_packed and not isinstance(target, nn.Parameter):
        # `w.data.copy_(f(w.data))` is how PEFT merges DoRA.
        storage.check_is_private("copy_")
        deltas.assign(target, deltas.checked_change("copy_", target, source.to(target.dtype)))
    elif is_packed or not _holds(target, source):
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


@intercepts(_set_data)
def set_data(tensor: PackedTensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise Error(f"a packed tensor's .data must be a tensor, not {type(data).__name__}.")
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(data, PackedTensor):
            data = data.detach()
            is_like = (data.shape, data.device) == (tensor.shape, tensor.device)
            if (
                not is_like
                or data.dtype not in COMPUTE_TYPES
                or not can_use_kernels(tensor._storage, data)
            ):
                return _unpack(tensor, data)
            # As for a dense tensor, views made before keep the former values.
            changed = PackedTensor._wrap(
                tensor._storage.duplicate(), tensor._geometry, tensor.dtype
            )
            deltas.assign(changed, data)
            data = PackedTensor._wrap(changed._storage, tensor._geometry, data.dtype)
        if torch._has_compatible_shallow_copy_type(tensor, data):
            _set_data(tensor, data)
            tensor._bind(data._storage, data._geometry, data.dtype)
        else:
            _become(tensor, data)


@intercepts(torch._has_compatible_shallow_copy_type)
def before_module_conversion(parameter: Tensor, converted: Tensor) -> Any:
    """`Module.to` asks this just before it chooses how to convert a parameter."""
    if isinstance(converted, PackedTensor):
        avoid_failing_swap(parameter, converted)
    return NotImplemented


@intercepts(Tensor.copy_)
def copy_into_new_layer(target: Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    """diffusers fuses projections by copying their `cat` into a new dense layer's weight."""
    if type(target) is not nn.Parameter or not isinstance(source, PackedTensor):
        return NotImplemented
    is_like = (target.shape, target.dtype, target.device) == (
        source.shape,
        source.dtype,
        source.device,
    )
    if not is_like or not source._is_concatenation or torch.is_grad_enabled():
        return NotImplemented
    was_trained = target.requires_grad
    try:
        _become(target.requires_grad_(False), source.scaled(1))
    except Error:  # something else refers to its memory
        target.requires_grad_(was_trained)
        return NotImplemented
    return target


def _unpack(tensor: PackedTensor, data: Tensor) -> None:
    """No delta leads to values of another shape, as `resize_token_embeddings` assigns them."""
    if data.numel() and not data.is_meta:
        warn_of_growth(
            f"A {tensor.format} {list(tensor.shape)} is no longer packed: its .data is now a dense "
            f"{list(data.shape)} of {describe_size(data.nbytes)}.",
            data.untyped_storage(),
        )
    _become(tensor, data)


def _become(tensor: Tensor, data: Tensor) -> None:
    """Gives the Python object another tensor's class and contents."""
    ours = {*PackedTensor.__annotations__, "_is_param"}
    attributes = {name: value for name, value in tensor.__dict__.items() if name not in ours}
    if isinstance(tensor, nn.Parameter):
        other: Tensor = nn.Parameter(data, tensor.requires_grad)
    else:
        other = data.detach().requires_grad_(tensor.requires_grad)
    try:
        torch.utils.swap_tensors(tensor, other)
    except RuntimeError as error:
        raise Error(
            f"a packed tensor cannot take this .data while something else refers to it. Replace "
            f"the parameter instead. ({error})"
        ) from error
    tensor.__dict__.update(attributes)


def _takes_values(operation: str, target: PackedTensor, needs_cpu: bool = True) -> bool:
    if target.device.type == "meta" or 0 in target.shape:
        return False
    check_is_not_traced(operation)
    if needs_cpu:
        target._storage.readable(operation)
    return True


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def _holds(target: PackedTensor, values: Tensor) -> bool:
    """Quantizing a weight's own values again would change them. Most others differ at once."""
    storage, view = target._storage, target._geometry
    if (
        not can_use_kernels(storage, values)
        or not view.shape
        or values.dtype not in _kernels.DTYPES
    ):
        return False
    pairs = (view.selected(0), values[0]), (view, values)
    return all(torch.equal(storage.values("copy_", part, new.dtype), new) for part, new in pairs)


def _stored_like(source: Tensor, storage: Storage) -> Storage:
    if isinstance(source, PackedTensor):
        if source._storage.is_filled_by(source._geometry):
            return source._storage
        if (ordered := in_order(source)) is not None:
            return ordered._storage
        source = fall_back("copy_", source, torch.float32)
    values = source.to("cpu", source.dtype if source.dtype in _kernels.DTYPES else torch.float32)
    values = _kernels.plain("copy_", "the source", values).reshape(storage.rows, storage.columns)
    return Storage.of_weight(_kernels.quantize(values, storage.format))


def _spliced(target: PackedTensor, source: Tensor) -> Storage | None:
    """The target's storage with some blocks replaced by the source's, if they are alike."""
    storage, format = target._storage, target._storage.format
    if not isinstance(source, PackedTensor) or (source.format, source.scale) != (
        format.name,
        storage.scale,
    ):
        return None
    order = target._geometry.memory_order()
    place = target._geometry.permuted(order).in_blocks(format.block_values)
    new = source._storage.blocks("copy_", source._geometry.permuted(order))
    if place is None or new is None or storage.additions or source._storage.additions:
        return None
    blocks = _kernels.to_blocks(storage.readable("copy_"))
    bytes_at = place.in_bytes(format.block_bytes)
    blocks.as_strided(*bytes_at).copy_(new.view(bytes_at.shape))
    weight = _kernels.from_blocks(blocks.numpy(), format, storage.rows, storage.columns)
    return Storage.of_weight(weight.scaled(storage.scale))
