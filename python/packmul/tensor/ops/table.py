"""The tables of handlers, and what becomes of an operator that has none."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from packmul._base import internals
from packmul._base.internals import DispatchKey, FunctionalTensor, OpOverload, is_fake, tree_leaves
from packmul._base.tensors import is_plain
from packmul.tensor.ops.fallback import fixed_shape_error, lazy_bits_honoured, run_densely
from packmul.tensor.ops.views import view
from packmul.tensor.packed import FUNCTIONS, PackedTensor

Handler = TypeVar("Handler", bound=Callable[..., Any])

_OPERATORS: dict[OpOverload | str, Callable[..., Any]] = {}


def implements(*operators: OpOverload | str) -> Callable[[Handler], Handler]:
    """Registers a handler of operators. It may return NotImplemented to decline a call.

    Another library's operator, which may not exist yet, goes by its name.
    """

    def register(handler: Handler) -> Handler:
        _OPERATORS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def intercepts(*functions: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Registers a handler of Python-level functions, which runs before autograd and autocast.

    It may return NotImplemented to let the call go on. torch.compile goes around these handlers.
    """

    def register(handler: Handler) -> Handler:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def dispatch(_: type, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with internals.DisableTorchFunctionSubclass():
        return _run(operator, args, kwargs or {})


def _run(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _OPERATORS.get(operator) or _OPERATORS.get(operator.name())
    if handler is not None and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    # Under inference_mode, operators such as matmul and reshape arrive whole.
    if _has_kernel(operator, "CompositeImplicitAutograd"):
        return decompose(operator, args, kwargs)
    name = operator.overloadpacket.__name__
    if operator.is_view and isinstance(args[0], PackedTensor):
        return view(operator, args, kwargs)
    if torch.Tag.inplace_view in operator.tags and isinstance(args[0], PackedTensor):
        raise fixed_shape_error(name)
    return run_densely(name, operator, args, kwargs, written_tensors(operator, args, kwargs))


def decompose(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Autocast acts on the parts of an operator such as einsum, but is off within a handler.
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    kind, key = _autocast_of(next(tensors).device.type)
    with enable_reentrant_dispatch():
        casts = torch.is_autocast_enabled(kind) and not _has_kernel(operator, key)
    with (
        lazy_bits_honoured(),
        internals.SetExcludeDispatchKeyGuard(getattr(DispatchKey, key), not casts),
    ):
        return internals.kernel_by_key_of(operator)(
            DispatchKey.CompositeImplicitAutograd, *args, **kwargs
        )


def written_tensors(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[object]:
    schema = internals.schema_of(operator)
    if operator.namespace == "c10d" and schema.name.endswith("_"):  # their schemas are silent
        yield from tree_leaves(args[0])
    for place, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def are_ordinary(*operands: torch.Tensor | None) -> bool:
    """Whether packmul's operators take these. Another library's subclass would not know them."""
    return all(
        operand is None
        or is_plain(operand)
        or (not operand.is_cpu and type(operand) in (torch.Tensor, torch.nn.Parameter))
        or (not hasattr(operand, "__tensor_flatten__") and is_fake(operand))
        or (internals.len_torch_dispatch_stack() and isinstance(operand, FunctionalTensor))
        for operand in operands
    )


@cache
def _autocast_of(device_type: str) -> tuple[str, str]:
    """The device type and the dispatch key of its autocast, or the CPU's if it has none."""
    key = f"Autocast{internals.dispatch_key_for_device(device_type)}"
    return (device_type, key) if hasattr(DispatchKey, key) else ("cpu", "AutocastCPU")


@cache
def _has_kernel(operator: OpOverload, key: str) -> bool:
    if not internals.dispatch_has_kernel(name := operator.name()):
        return False
    return internals.dispatch_has_kernel_for_key(name, getattr(DispatchKey, key))
