"""A drop-in for InvokeAI's GGMLTensor.

Towards its host it has the dtype and the element count of the stored data, as the original has.
Operators see a tensor of the logical shape and run on the values that it holds.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from packmul._base import internals
from packmul._base.formats import format_info, formats
from packmul._base.internals import DisableTorchFunctionSubclass, OpOverload, tree_map_only
from packmul._base.precision import exact_unless_chosen
from packmul._base.state_versions import check_version
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul._storage.tiling import stored_shape
from packmul.blocks import from_blocks
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.writing import unwrapped
from packmul.tensor import PackedTensor
from packmul.tensor.ops.table import decompose, written_tensors
from packmul.tensor.wrapper import Wrapper

aten = torch.ops.aten
_STATE_VERSION = 1
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.type_as}
_CASTS |= {Tensor.long, Tensor.int, Tensor.short, Tensor.char, Tensor.byte, Tensor.bool}
_CASTS_BY_ARGUMENT = {Tensor.to, Tensor.type}
_PRODUCTS = {torch.nn.functional.linear, torch.addmm}
_ALIASES = {aten.detach.default, aten.alias.default}


class GGMLTensor(Wrapper):
    """A tensor of a GGUF file that stays packed and computes in `compute_dtype`.

    `data` is what `gguf.quantize` or `gguf.GGUFReader` gives, as a tensor, and the type is a
    `gguf.GGMLQuantizationType`.
    """

    compute_dtype: torch.dtype
    _ggml_quantization_type: Enum
    _quantized_shape: torch.Size
    _held: Tensor

    def __new__(
        cls,
        data: Tensor,
        ggml_quantization_type: Enum,
        tensor_shape: Sequence[int],
        compute_dtype: torch.dtype,
    ) -> "GGMLTensor":
        if not isinstance(data, Tensor) or isinstance(data, GGMLTensor | PackedTensor):
            raise Error(f"GGMLTensor: the data must be a plain tensor, not {type(data).__name__}.")
        if not isinstance(ggml_quantization_type, Enum):
            raise Error(
                "GGMLTensor: the type must be a gguf.GGMLQuantizationType, not "
                f"{ggml_quantization_type!r}."
            )
        if not isinstance(compute_dtype, torch.dtype) or not compute_dtype.is_floating_point:
            raise Error(f"GGMLTensor: compute_dtype must be a float type, not {compute_dtype!r}.")
        format = ggml_quantization_type.name.lower()
        held = _hold(data, format, torch.Size(tensor_shape), compute_dtype)
        tensor = cls._hollow(held.shape, data.dtype, held.device)
        tensor._held, tensor._quantized_shape = held, data.shape
        tensor._ggml_quantization_type, tensor.compute_dtype = ggml_quantization_type, compute_dtype
        return tensor

    def _holding(self, held: Tensor) -> "GGMLTensor":
        tensor = self._hollow(held.shape, self.dtype, held.device)
        vars(tensor).update({name: getattr(self, name) for name in self._contents}, _held=held)
        return tensor

    @property
    def quantized_data(self) -> Tensor:
        """The data as it was given. If it is packed, each access rebuilds it as a copy."""
        if self._held.is_meta:
            return torch.empty(self._quantized_shape, dtype=self.dtype, device="meta")
        data = self._held.to_blocks() if isinstance(self._held, PackedTensor) else self._held
        return data.reshape(-1).view(self.dtype).view(self._quantized_shape)

    @quantized_data.setter
    def quantized_data(self, data: Tensor) -> None:
        self.data = type(self)(data, self._ggml_quantization_type, self.shape, self.compute_dtype)

    @property
    def quantized_shape(self) -> torch.Size:
        return self._quantized_shape

    @property
    def tensor_shape(self) -> torch.Size:
        return self._held.shape

    @tensor_shape.setter
    def tensor_shape(self, shape: Sequence[int]) -> None:
        kind = self._ggml_quantization_type
        self.data = type(self)(self.quantized_data, kind, shape, self.compute_dtype)

    def get_dequantized_tensor(self) -> Tensor:
        """The values as a dense tensor in `compute_dtype`."""
        return _dense(self._held.to(self.compute_dtype))

    def numel(self) -> int:
        """The data's count, so that its product with `element_size()` is the packed size."""
        return self._quantized_shape.numel()

    nelement = numel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._held.nbytes

    def data_ptr(self) -> int:
        return self._held.data_ptr()

    def requires_grad_(self, mode: bool = True) -> "GGMLTensor":
        """Does nothing: a quantized weight takes no gradient."""
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return (
            f"GGMLTensor(type={self._ggml_quantization_type.name}, shape={list(self.shape)}, "
            f"compute_dtype={self.compute_dtype})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "GGMLTensor":
        result = memo[id(self)] = self._holding(self._held.clone())
        result.__dict__ = self.__dict__ | result.__dict__
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        kind, attributes = self._ggml_quantization_type.name, self._foreign_attributes()
        state = self.quantized_data, kind, tuple(self.shape), self.compute_dtype, attributes
        return rebuild, (_STATE_VERSION, state)

    @classmethod
    def _intercept(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _PRODUCTS and "out" not in kwargs:
            return _on_values(func, args, kwargs)
        if args and isinstance(args[0], GGMLTensor):
            _refuse_changes(func, args[1:], kwargs)
        return NotImplemented

    @classmethod
    def _dispatch(cls, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket is aten.to:  # arrives whole under inference_mode
            with DisableTorchFunctionSubclass():
                return decompose(func, args, kwargs)
        if any(isinstance(target, GGMLTensor) for target in written_tensors(func, args, kwargs)):
            raise _read_only(func.overloadpacket.__name__)
        base = args[0]
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, base.dtype):
            return base._holding(base._held.to(kwargs.get("device"), copy=True))
        if func is aten.clone.default:
            return base._holding(base._held.clone())
        if not func.is_view:
            return _on_values(func, args, kwargs, cast=not internals.schema_of(func).is_mutable)
        # A view shares its base's version counter, which an inference tensor lacks.
        with internals.InferenceMode(base.is_inference()):
            return base._holding(base._held) if func in _ALIASES else _on_values(func, args, kwargs)


def rebuild(version: int, state: tuple[Any, ...]) -> GGMLTensor:
    """Saved files name this function, so it must keep its module and name."""
    check_version(version, "GGMLTensor", 1, _STATE_VERSION)
    data, kind, shape, compute_dtype, attributes = state
    try:
        types = import_module("gguf").GGMLQuantizationType
    except ImportError as error:
        raise Error(f"load: a GGMLTensor needs gguf (pip install gguf): {error}") from error
    tensor = GGMLTensor(data, types[kind], shape, compute_dtype)
    tensor.__dict__ = attributes | tensor.__dict__
    return tensor


def _on_values(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], cast: bool = True
) -> Any:
    """Calls with the values of each GGMLTensor, and all floats in the first one's compute type."""
    leaves = (*args, *kwargs.values())
    if not any(isinstance(leaf, GGMLTensor) for leaf in leaves):
        leaves = tuple(internals.tree_leaves(leaves))
    dtype = next(leaf.compute_dtype for leaf in leaves if isinstance(leaf, GGMLTensor))

    def values(argument: Any) -> Any:
        if isinstance(argument, GGMLTensor):
            return argument._held.to(dtype)
        if isinstance(argument, Tensor):
            return argument.to(dtype) if cast and argument.is_floating_point() else argument
        return list(map(values, argument)) if isinstance(argument, list) else argument

    with exact_unless_chosen():
        result = func(*map(values, args), **{name: values(kwargs[name]) for name in kwargs})
    if type(result) is Tensor:
        return result
    return tree_map_only(PackedTensor, _dense, result)


def _refuse_changes(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """What PyTorch would answer without the dispatcher, or by writing to a dense copy."""
    if func is Tensor.__setitem__:
        raise _read_only("setitem")
    names_a_dtype = func in _CASTS_BY_ARGUMENT and any(
        isinstance(argument, torch.dtype | Tensor) or (func is Tensor.type and argument)
        for argument in (*args, *kwargs.values())
    )
    if func in _CASTS or names_a_dtype:
        raise Error(
            "a GGMLTensor cannot be cast. Set its compute_dtype, or cast its "
            "get_dequantized_tensor()."
        )


def _read_only(operation: str) -> Error:
    return Error(
        f"{operation}: a GGMLTensor cannot be changed in place. Change its "
        "get_dequantized_tensor(), and load state dicts with assign=True."
    )


def _hold(data: Tensor, format: str, shape: torch.Size, compute_dtype: torch.dtype) -> Tensor:
    """The values: packed, or the data itself if it is numbers that no product would convert."""
    number_type = PLAIN_DTYPES.get(format)
    if number_type is None and format not in formats():
        raise Error(f"GGMLTensor: {format.upper()} is not a type that weights are stored in.")
    if data.dtype not in (torch.uint8, number_type):
        raise Error(f"GGMLTensor: {format.upper()} data cannot be {data.dtype}.")
    if number_type is None:
        info = format_info(format)
        needed = shape.numel() / info.block_values * info.block_bytes
    else:
        needed = shape.numel() * number_type.itemsize
    if data.nbytes != needed:
        raise Error(
            f"GGMLTensor: shape {list(shape)} in {format.upper()} takes {needed:.12g} bytes, but "
            f"the data has {data.nbytes}."
        )
    flat = data.detach().reshape(-1)
    is_converted = len(shape) == 2 and number_type != compute_dtype and format in formats()
    if number_type is not None and not is_converted:
        return flat.view(number_type).view(shape)
    dtype = compute_dtype if compute_dtype in DTYPES else torch.float32
    raw = flat.view(torch.uint8)
    if raw.is_meta:
        info = format_info(format)
        storage = Storage.of_tiles(raw, (info, *stored_shape(shape, info), 1.0))
        return PackedTensor._wrap(storage, Geometry.contiguous(shape), dtype)
    return from_blocks(raw, format, shape, dtype)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, PackedTensor) else tensor


torch.serialization.add_safe_globals([rebuild])
unwrapped.register(GGMLTensor, attrgetter("_held"))
