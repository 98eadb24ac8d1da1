"""What a prepared layer sees as its weight while FSDP2 has gathered only quantized copies."""

from itertools import count
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from packmul._base.internals import OpOverload, disabled_torch_function
from packmul._base.operators import define, library
from packmul._native import Error
from packmul.operands import Operand
from packmul.operands.schemes import scheme_of
from packmul.tensor.wrapper import Wrapper, stable_hash

aten = torch.ops.aten


class Supplier(Protocol):
    def copy(self, along_rows: bool) -> Operand: ...


#: A traced graph can carry no object, so it carries a key of this.
_suppliers: WeakValueDictionary[int, Supplier] = WeakValueDictionary()
_keys = count()


class StandIn(Wrapper):
    """It has the weight's shape, dtype and gradient, and no values."""

    _key: Tensor
    _format: str

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(
        cls, key: Tensor, format: str, shape: Any, dtype: torch.dtype, device: torch.device
    ) -> "StandIn":
        self = cls._hollow(shape, dtype, device)
        self._key, self._format = key, format
        return self

    @staticmethod
    def of(
        supplier: Supplier, format: str, shape: Any, dtype: torch.dtype, device: torch.device
    ) -> "StandIn":
        _suppliers[key := next(_keys)] = supplier
        return StandIn(torch.tensor(key, device="cpu"), format, shape, dtype, device)

    def quantized_copy(self, along_rows: bool) -> Operand:
        if not torch.compiler.is_compiling():
            return _suppliers[int(self._key)].copy(along_rows)
        parts = torch.ops.packmul.gathered_copy(self, along_rows)
        return scheme_of(self._format).operand(parts, self.shape, along_rows)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"StandIn(format={self._format!r}, shape={list(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_key"], (self._format, self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Any, outer_stride: Any
    ) -> "StandIn":
        format, dtype, device = context
        return StandIn(inner["_key"], format, outer_size, dtype, device)

    _stable_hash_for_caching = stable_hash

    @classmethod
    def _dispatch(cls, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self = args[0] if args else None
        if isinstance(self, StandIn):
            if func is torch.ops.packmul.gathered_copy.default:
                facts = self._format, self.shape, self.device
                return torch.ops.packmul.copy_by_key(self._key, args[1], *facts)
            if _is_same_view(func, args):
                return StandIn(self._key, self._format, self.shape, self.dtype, self.device)
            if func in (aten.zeros_like.default, aten.empty_like.default):
                return func(torch.empty(self.shape, dtype=self.dtype, device=self.device), **kwargs)
        raise Error(
            f"{func.overloadpacket.__name__}: FSDP2 has gathered only quantized copies of this "
            "weight, which its layer's forward reads. For its values, call full_tensor() on the "
            "sharded parameter, or leave the layer out with prepare_training's filter."
        )


def _is_same_view(func: Any, args: tuple[Any, ...]) -> bool:
    if func is aten.as_strided.default:
        return (tuple(args[1]), tuple(args[2])) == (args[0].shape, args[0].stride())
    if func is aten.view.default:
        return tuple(args[1]) == tuple(args[0].shape)
    return func in (aten.detach.default, aten.alias.default)


def _copy_by_key(key: Tensor, along_rows: bool, *_: object) -> list[Tensor]:
    # Clones, since a compiled graph writes over the results that it has finished with.
    return [part.clone() for part in _suppliers[int(key)].copy(along_rows).parts()]


def _describe_copy(
    key: Tensor, along_rows: bool, format: str, shape: list[int], device: torch.device
) -> list[Tensor]:
    values = key.new_empty(shape, dtype=torch.float32, device=device)
    options = "floor", None, 0, None, None, None
    parts: list[Tensor] = torch.ops.packmul.quantize_operand(values, format, [along_rows], *options)
    return parts


library.define("gathered_copy(Tensor weight, bool along_rows) -> Tensor[]")
define(
    "copy_by_key(Tensor key, bool along_rows, str format, SymInt[] shape, Device device) "
    "-> Tensor[]",
    _copy_by_key,
    _describe_copy,
)
