"""The tables of handlers, and what becomes of an operator that has none."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from packmul._kernels import is_plain
from packmul._native import Error
from packmul.ops.views import view
from packmul.tensor import FUNCTIONS, PackedTensor

Handler = TypeVar("Handler", bound=Callable[..., Any])

_OPERATORS: dict[OpOverload, Callable[..., Any]] = {}


def implements(*operators: OpOverload) -> Callable[[Handler], Handler]:
    """Registers a handler of ATen operators. It may return NotImplemented to decline a call."""

    def register(handler: Handler) -> Handler:
        _OPERATORS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def intercepts(*functions: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Registers a handler of Python-level functions, which runs before autograd and autocast."""

    def register(handler: Handler) -> Handler:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def dispatch(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _OPERATORS.get(operator)
    if handler is not None and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    # Under inference_mode, operators such as matmul and reshape arrive whole.
    if _is_composite(operator):
        return decompose(operator, args, kwargs)
    if operator._schema.is_mutable:
        if any(isinstance(leaf, PackedTensor) for leaf in written_tensors(operator, args, kwargs)):
            raise read_only_error(operator.overloadpacket.__name__)
    elif operator.is_view and isinstance(args[0], PackedTensor):
        return view(operator, args, kwargs)
    args, kwargs = tree_map_only(PackedTensor, lambda packed: packed.dequantize(), (args, kwargs))
    return operator(*args, **kwargs)


def decompose(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def written_tensors(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[object]:
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def can_use_kernels(*operands: torch.Tensor | None) -> bool:
    """A mode that is still active in a handler is tracing, and would not see what a kernel does."""
    return not torch._C._len_torch_dispatch_stack() and all(
        operand is None or is_plain(operand) for operand in operands
    )


def read_only_error(operation: str) -> Error:
    return Error(
        f"{operation}: a packed tensor cannot be changed in place. Change its dequantize() and "
        "pass that to copy_() on the whole tensor, or to packmul.quantize()."
    )


@cache
def _is_composite(operator: OpOverload) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, torch._C.DispatchKey.CompositeImplicitAutograd
    )
