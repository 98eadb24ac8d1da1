"""Runs an operator that has no handler on dense values, and keeps what it writes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from packmul._base import internals
from packmul._base.fallbacks import report_fallback
from packmul._base.internals import DispatchKey, SetExcludeDispatchKeyGuard
from packmul._base.tensors import FLOAT_FORMATS, check_dtype
from packmul._base.text import size_text
from packmul._base.warnings import warn_of_growth
from packmul._native import Error, Format
from packmul._storage import operators
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.tensor.packed import PackedTensor

_ARITHMETIC = {"add", "sub", "mul", "div", "addmm", "lerp"}


def fall_back(operation: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values, for an operator that cannot use them packed."""
    if not isinstance(tensor, PackedTensor):
        return tensor
    if tensor.device.type != "meta" and 0 not in tensor.shape and not tensor._storage.is_lookup:
        report_fallback(operation, tensor.format, tensor.shape)
    return operators.dequantize(tensor._storage, tensor._geometry, dtype or tensor.dtype)


def run_densely(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: Iterable[object] = (),
) -> Any:
    """Each packed tensor in `written` ends up in a float format, which holds any result."""
    targets = {id(one): one for one in written if isinstance(one, PackedTensor)}
    wholes = {target._storage: _whole(name, target) for target in targets.values()}
    views = {key: wholes[one._storage].as_strided(*one._geometry) for key, one in targets.items()}

    def read(tensor: PackedTensor) -> Tensor:
        if id(tensor) in views:
            return views[id(tensor)]
        values = fall_back(name, tensor)
        tensor._storage.was_computed_with |= name in _ARITHMETIC
        return values

    args, kwargs = internals.tree_map_only(PackedTensor, read, (args, kwargs))
    with lazy_bits_honoured():
        result = function(*args, **kwargs)
    if not targets:
        return result
    if any(Geometry.of(views[key]) != target._geometry for key, target in targets.items()):
        raise fixed_shape_error(name)
    for leaf in internals.tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject) and hasattr(leaf, "wait"):  # a collective's work
            leaf.wait()
    for storage, values in wholes.items():
        _keep(name, storage, values)
    originals = {id(view): targets[key] for key, view in views.items()}
    return internals.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


@contextmanager
def lazy_bits_honoured() -> Iterator[None]:
    """Within a handler, PyTorch would ignore that a view is conjugated or negated."""
    with (
        SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
    ):
        yield


def check_is_not_traced(operation: str) -> None:
    if internals.len_torch_dispatch_stack():
        raise Error(f"{operation}: a packed tensor cannot be changed in a traced program.")


def fixed_shape_error(operation: str) -> Error:
    return Error(f"{operation}: a packed tensor's shape cannot change in place. Use a view.")


def _whole(operation: str, target: PackedTensor) -> Tensor:
    storage = target._storage
    check_is_not_traced(operation)
    check_dtype(operation, "a packed tensor that is written to", target.dtype)
    whole = Geometry.contiguous((storage.rows, storage.columns))
    return fall_back(operation, PackedTensor._wrap(storage, whole, target.dtype)).contiguous()


def _keep(operation: str, storage: Storage, values: Tensor) -> None:
    if values.is_meta or values.numel() == 0:
        return
    if torch.equal(values, storage.values(operation, Geometry.of(values), values.dtype)):
        return
    format, (rows, columns) = Format(FLOAT_FORMATS[values.dtype]), values.shape
    data = values.view(-1).view(torch.uint8)
    changed = Storage.of_rows(data, (format, rows, columns, 1.0), storage.device)
    if format != storage.format or storage.additions is not None:
        storage.check_is_private(operation)
        warn_of_growth(
            f"{operation} has turned a {storage.format.name} {list(values.shape)} into "
            f"{format.name} of {size_text(values.nbytes)}, since blocks cannot hold its "
            "result. packmul.quantize packs it again.",
            changed.tiles,
        )
    storage.write(operation, changed)
