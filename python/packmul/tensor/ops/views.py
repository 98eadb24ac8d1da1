"""Every view operator: t, slice, select, split, detach, expand and the rest.

No data moves. A view is packed even where no kernel can use it, so that a write to it is seen.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from packmul._base import internals
from packmul._base.internals import FakeTensorMode, OpOverload, tree_leaves
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul.tensor.packed import PackedTensor

aten = torch.ops.aten
_ALIASES = {aten.detach.default, aten.alias.default}


def view(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base: PackedTensor = args[0]
    storage, geometry, dtype = base._storage, base._geometry, base.dtype
    found: Geometry | list[Geometry] = geometry
    if operator not in _ALIASES:
        is_simple = not kwargs and all(
            type(n) is int for n in (*args[1:], *geometry.numbers(), storage.rows)
        )
        find: Callable[..., Any] = _remembered_geometry if is_simple else _geometry_of
        found = find(operator, storage.rows * storage.columns, geometry, dtype, *args[1:], **kwargs)
    # A view shares its base's version counter, which an inference tensor lacks.
    with internals.InferenceMode(base.is_inference()):
        if isinstance(found, list):
            return [PackedTensor._wrap(storage, part, dtype) for part in found]
        result = PackedTensor._wrap(storage, found, dtype)
    # PEFT merges into a convolution through a view of its `.data`. A new parameter is an alias.
    if base._is_data and operator not in _ALIASES:
        result._is_data = True
    return result


def swapped(tensor: PackedTensor) -> PackedTensor:
    """As `mT`, but no view in autograd's eyes."""
    return PackedTensor._wrap(tensor._storage, tensor._geometry.swapped(), tensor.dtype)


def _geometry_of(
    operator: OpOverload,
    values: int,
    base: Geometry,
    dtype: torch.dtype,
    /,
    *args: Any,
    **kwargs: Any,
) -> Geometry | list[Geometry]:
    """PyTorch works it out, on a tensor without data."""
    with _unrecorded(tree_leaves((values, base, args, kwargs))):
        whole = torch.empty(values, dtype=dtype, device="meta")
        shadows = operator(whole.as_strided(*base), *args, **kwargs)
    if not isinstance(shadows, torch.Tensor):
        return list(map(Geometry.of, shadows))
    if shadows.dtype != dtype or shadows.is_neg():
        raise Error(
            f"{operator.overloadpacket.__name__}: a packed tensor's bits are not its values. "
            "Call dequantize() or to_blocks() first."
        )
    return Geometry.of(shadows)


@contextmanager
def _unrecorded(arguments: list[object]) -> Iterator[None]:
    """Out of a tracer's sight. Only fake tensors take symbolic numbers as they are."""
    symbol = next((one for one in arguments if isinstance(one, torch.SymInt)), None)
    if symbol is None:
        with internals.DisableTorchDispatch():
            yield
    else:
        fake = FakeTensorMode(shape_env=symbol.node.shape_env)
        with internals.disable_current_modes(), fake, internals.enable_python_dispatcher():
            yield


_remembered_geometry = lru_cache(maxsize=4096)(_geometry_of)
