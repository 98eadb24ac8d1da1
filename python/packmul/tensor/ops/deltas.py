"""Changes that are kept beside the packed values, since quantizing again would erase them."""

import torch
from torch import Tensor

from packmul._base.tensors import DTYPES, dense_values, mixed_devices_error
from packmul._base.text import size_text
from packmul._base.warnings import warn_of_growth
from packmul._native import Error
from packmul._storage.additions import Additions
from packmul._storage.storage import Storage
from packmul.tensor.packed import PackedTensor

_EPSILON = torch.finfo(torch.float32).eps


def add(tensor: PackedTensor, change: Tensor) -> None:
    """`tensor += change`. Taking away what was added frees the delta."""
    storage, old = tensor._storage, tensor._storage.additions or Additions()
    # Adapter libraries add a change in float32 and take it away in the weight's type.
    change = change.to(tensor.dtype if tensor.dtype in DTYPES else torch.float32)
    if old.delta is None:
        new = old._replace(delta=change.new_zeros(storage.rows * storage.columns), noise=0.0)
    else:
        noise = old.noise
        if noise == 0 and old.delta.dtype != change.dtype:
            # The model was cast since its merge, and the adapter's factors were rounded with it.
            epsilon = max(_epsilon(old.delta.dtype), _epsilon(change.dtype))
            noise = 2 * epsilon * _peak(old.delta.nan_to_num(0, 0, 0))
        new = old._replace(delta=old.delta.to(torch.float32, copy=True), noise=noise)
    place = new.delta_at(tensor._geometry)
    assert place is not None
    place.add_(change)
    assert new.delta is not None
    peak = _peak(new.delta)
    # A delta as small as its own rounding must not vanish at the next change.
    if peak == 0 or (peak <= new.noise and old.delta is not None and peak < _peak(old.delta) / 2):
        new = old.without_delta()
    elif old.delta is not None and peak < torch.inf:
        new = new._replace(noise=new.noise + peak * _EPSILON)
    _install(tensor, storage, new)


def assign(tensor: PackedTensor, values: Tensor) -> None:
    """Makes the view hold these values. Values computed back to the base free the delta."""
    storage, view = tensor._storage, tensor._geometry
    old = storage.additions or Additions()
    base = old.without_delta().add_to(storage.base_values("data", view, torch.float32), view)
    change = values.float() - base
    if (former := old.delta_at(view)) is None:
        if torch.equal(values.float(), base.to(values.dtype).float()):
            return
    elif torch.equal(values.float(), (base + former).to(values.dtype).float()):
        return
    elif _is_rounding(change, base, former, tensor.dtype, old.noise):
        change = change.new_zeros(())
    delta = change.new_zeros(storage.rows * storage.columns)
    new = old._replace(delta=delta if old.delta is None else delta.copy_(old.delta))
    place = new.delta_at(view)
    assert place is not None
    place.copy_(change)
    # The difference is as exact as the values were, which counts if it is taken away by `-=`.
    noise = old.noise + _peak(values.float().nan_to_num(0, 0, 0)) * _epsilon(values.dtype) / 2
    is_empty = _peak(delta) == 0
    _install(tensor, storage, old.without_delta() if is_empty else new._replace(noise=noise))


def checked_change(operation: str, tensor: PackedTensor, change: Tensor) -> Tensor:
    if change.is_complex():
        raise Error(f"{operation}: a packed tensor cannot take {change.dtype} values.")
    if change.layout is not torch.strided:  # as SHiRA's is
        change = change.to_dense()
    change = dense_values(operation, "the change", change)
    if change.device != tensor.device and not (change.is_cpu and change.ndim == 0):
        raise mixed_devices_error(operation, "the change", change.device, tensor.device)
    try:
        return change.to(tensor.device).expand(tensor.shape)
    except RuntimeError:
        raise Error(
            f"{operation}: {list(change.shape)} does not fit a packed {list(tensor.shape)}."
        ) from None


def _is_rounding(
    change: Tensor, base: Tensor, former: Tensor, dtype: torch.dtype, noise: float
) -> bool:
    """Undoing several merges magnifies their rounding, which in float32 is small all the same."""
    if _peak(change) <= _peak(former) * 128 * _EPSILON:
        return True
    slack = 2 if change.norm() < former.norm() / 8 else 1
    error = (base.abs() + former.abs()) * max(_epsilon(dtype) * slack, 8 * _EPSILON)
    return bool(change.norm() <= error.norm() and (change.abs() <= 4 * (error + noise)).all())


def _epsilon(dtype: torch.dtype) -> float:
    return max(_EPSILON, torch.finfo(dtype).eps)


def _peak(values: Tensor) -> float:
    if values.numel() == 0:
        return 0
    return float(torch.stack(values.aminmax()).abs().max())


def _install(tensor: PackedTensor, storage: Storage, additions: Additions) -> None:
    had_delta = storage.additions is not None and storage.additions.delta is not None
    if (delta := additions.delta) is not None and not had_delta:
        warn_of_growth(_notice(tensor, delta), delta)
    storage.additions, storage.was_computed_with = additions.or_none(), False


def _notice(tensor: PackedTensor, delta: Tensor) -> str:
    return (
        f"A {tensor.format} {list(tensor.shape)} now holds a dense delta of "
        f"{size_text(delta.nbytes)} beside its blocks, since quantizing again would erase the "
        "change. So does each other weight that this call changes. Unmerging frees it, and "
        "packmul.add_lora needs none."
    )
