"""What all of packmul's tensor subclasses share. Each has a shape, but no memory of its own."""

import hashlib
from collections.abc import Callable, Sequence
from inspect import get_annotations
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from packmul._base import internals
from packmul._base.internals import DisableTorchFunctionSubclass, OpOverload
from packmul._native import Error

Kind = TypeVar("Kind", bound="Wrapper")
assign_data = Tensor.data.__set__  # type: ignore[attr-defined]

_NO_DENSE_MEMORY = (
    "packmul: a packed tensor has no dense memory. Call dequantize() for its values. To save it, "
    "use packmul.save, save_pretrained or torch.save. To give a layer a packed weight, replace the "
    "parameter instead of assigning to its .data."
)


class Wrapper(Tensor):
    """A subclass annotates the attributes that hold its contents, and fills them in `__new__`."""

    _contents: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls._contents:  # what a user's subclass adds is foreign
            kinds = get_annotations(cls)
            cls._contents = tuple(it for it in kinds if "ClassVar" not in str(kinds[it]))

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @classmethod
    def _hollow(
        cls: type[Kind], shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any
    ) -> Kind:
        tensor = internals.make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        tensor._forbid_dense_memory()
        return tensor

    def _forbid_dense_memory(self) -> None:
        """Code that goes around the dispatcher then raises instead of following a null pointer."""
        with DisableTorchFunctionSubclass():
            memory = internals.cdata_of(self.untyped_storage())
        internals.set_storage_data_ptr_access_error_msg(memory, _NO_DENSE_MEMORY)

    def _foreign_attributes(self) -> dict[str, Any]:
        """What others have attached, such as the mark of a parameter."""
        return {name: value for name, value in self.__dict__.items() if name not in self._contents}

    @classmethod
    def _intercept(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a function that the subclass answers itself."""
        return NotImplemented

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if (result := cls._intercept(func, args, kwargs or {})) is not NotImplemented:
            return result
        if func == assign_data and getattr(args[1], "_contents", None) is not cls._contents:
            name = cls.__name__
            raise Error(f"a {name}'s .data must be another {name}. Replace the parameter instead.")
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if func == assign_data:
            for name in cls._contents:
                setattr(args[0], name, getattr(args[1], name))
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def _dispatch(cls, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def stable_hash(wrapper: Any) -> str:
    """For torch.compile's cache, of a wrapper whose inner tensors are plain."""
    names, context = wrapper.__tensor_flatten__()
    parts = [(it.shape, it.stride(), it.dtype) for it in (getattr(wrapper, n) for n in names)]
    facts = names, context, parts, wrapper.shape, wrapper.device, wrapper.requires_grad
    return hashlib.sha256(repr(facts).encode()).hexdigest()
