"""The tables of handlers, and what becomes of an operator that has none."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from packmul import _operators
from packmul._fallbacks import report_fallback
from packmul._kernels import DTYPES, is_plain
from packmul._native import Error
from packmul.ops.views import view
from packmul.tensor import FUNCTIONS, PackedTensor

Handler = TypeVar("Handler", bound=Callable[..., Any])

aten = torch.ops.aten
_OPERATORS: dict[OpOverload | str, Callable[..., Any]] = {}
_ARITHMETIC = {aten.add, aten.sub, aten.mul, aten.div, aten.addmm, aten.lerp}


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


def dispatch(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _OPERATORS.get(operator) or _OPERATORS.get(operator._name)
    if handler is not None and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    # Under inference_mode, operators such as matmul and reshape arrive whole.
    if _is_composite(operator):
        return decompose(operator, args, kwargs)
    name = operator.overloadpacket.__name__
    if operator._schema.is_mutable:
        if any(isinstance(leaf, PackedTensor) for leaf in written_tensors(operator, args, kwargs)):
            raise read_only_error(name)
    elif operator.is_view and isinstance(args[0], PackedTensor):
        return view(operator, args, kwargs)

    def read(tensor: PackedTensor) -> torch.Tensor:
        values = fall_back(name, tensor)
        tensor._storage.was_computed_with |= operator.overloadpacket in _ARITHMETIC
        return values

    args, kwargs = tree_map_only(PackedTensor, read, (args, kwargs))
    return operator(*args, **kwargs)


def fall_back(
    operation: str, tensor: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The values, for an operator that cannot use them packed."""
    if not isinstance(tensor, PackedTensor):
        return tensor
    if tensor.device.type != "meta" and 0 not in tensor.shape:
        report_fallback(operation, tensor.format, tensor.shape)
    return values_of(tensor, dtype)


@implements(aten.dequantize.self)
def values_of(tensor: PackedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype or tensor.dtype
    decoded = dtype if dtype in DTYPES else torch.float32
    return _operators.dequantize(tensor._storage, tensor._geometry, decoded).to(dtype)


def decompose(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def written_tensors(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[object]:
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def are_ordinary(*operands: torch.Tensor | None) -> bool:
    """Whether packmul's operators take these. Another library's subclass would not know them."""
    return all(
        operand is None
        or is_plain(operand)
        or (not operand.is_cpu and type(operand) in (torch.Tensor, torch.nn.Parameter))
        or (not hasattr(operand, "__tensor_flatten__") and is_fake(operand))
        or (torch._C._len_torch_dispatch_stack() and _is_functional(operand))
        for operand in operands
    )


def read_only_error(operation: str) -> Error:
    return Error(
        f"{operation}: a packed tensor cannot be changed in place like this. Change its "
        "dequantize() and pass that to copy_() on the whole tensor, or add the difference with +=."
    )


def _is_functional(operand: torch.Tensor) -> bool:
    return isinstance(operand, torch._subclasses.functional_tensor.FunctionalTensor)


@cache
def _is_composite(operator: OpOverload) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, torch._C.DispatchKey.CompositeImplicitAutograd
    )
