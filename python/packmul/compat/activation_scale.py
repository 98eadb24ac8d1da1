"""A drop-in for torchao's WeightTensorWithLinearActivationScaleMetadata.

It stands for `original_weight_tensor / scale`, with the scale along the input channels.
"""

import copy
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from packmul._base import internals
from packmul._base.internals import DisableTorchFunctionSubclass, OpOverload, tree_map_only
from packmul._base.precision import exact_unless_chosen
from packmul._base.state_versions import check_version
from packmul._native import Error
from packmul._storage import input_scales
from packmul._storage.additions import Additions
from packmul._storage.operators import can_use_kernels
from packmul.tensor import PackedTensor
from packmul.tensor.ops.table import decompose, written_tensors
from packmul.tensor.wrapper import Wrapper

aten = torch.ops.aten
_NAME = "WeightTensorWithLinearActivationScaleMetadata"
_STATE_VERSION = 1

Scaled: TypeAlias = "WeightTensorWithLinearActivationScaleMetadata"


class WeightTensorWithLinearActivationScaleMetadata(Wrapper):
    """A weight whose `F.linear(x, weight, bias)` is `F.linear(x / scale, inner, bias)`.

    The inner weight may be a float tensor, a packed one or another library's subclass. The scale
    is one number, or one for each input channel.
    """

    tensor_data_names: ClassVar[list[str]] = ["original_weight_tensor", "scale"]
    tensor_attribute_names: ClassVar[list[str]] = []

    original_weight_tensor: Tensor
    scale: Tensor
    _is_transposed: bool

    def __new__(cls, original_weight_tensor: Tensor, scale: Tensor | float) -> Scaled:
        inner = original_weight_tensor
        if not isinstance(inner, Tensor) or inner.ndim == 0:
            raise Error(f"{_NAME}: the weight must be a tensor with at least one dimension.")
        _check_scale(_NAME, scale, inner, inner.shape[-1])
        return cls._wrap(inner, torch.as_tensor(scale, device=inner.device), False)

    @classmethod
    def from_float(cls, input_float: Tensor, scale: Tensor | float) -> Scaled:
        return cls(input_float, scale)

    @classmethod
    def _wrap(cls, inner: Tensor, scale: Tensor, is_transposed: bool) -> Scaled:
        tensor = cls._hollow(inner.shape, inner.dtype, inner.device)
        tensor.original_weight_tensor, tensor.scale = inner, scale
        tensor._is_transposed = is_transposed
        return tensor

    def _apply_fn_to_data(self, change: Callable[[Tensor], Tensor]) -> Scaled:
        inner, scale = change(self.original_weight_tensor), change(self.scale)
        return self._wrap(inner, scale, self._is_transposed)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{_NAME}({self.original_weight_tensor!r}, scale={self.scale!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Scaled:
        """Older PyTorch's own asks for the dense memory."""
        state = copy.deepcopy(self.__dict__, memo)
        result = self._wrap(state["original_weight_tensor"], state["scale"], self._is_transposed)
        result.__dict__.update(state)
        result.requires_grad = self.requires_grad
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return rebuild_scaled, (_STATE_VERSION, dict(self.__dict__))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A file from torchao's class has no `_is_transposed`."""
        self.__dict__.update({"_is_transposed": False} | state)
        self._forbid_dense_memory()
        inner = self.original_weight_tensor
        _check_scale("load", self.scale, inner, inner.shape[0 if self._is_transposed else -1])

    def share_memory_(self) -> Scaled:
        _share_parts(self)
        return self

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return list(self.tensor_data_names), self._is_transposed

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], is_transposed: bool, outer_size: Any, outer_stride: Any
    ) -> Scaled:
        return cls._wrap(inner["original_weight_tensor"], inner["scale"], bool(is_transposed))

    @classmethod
    def _intercept(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return _linear(*args, **kwargs) if func is torch.nn.functional.linear else NotImplemented

    @classmethod
    def _dispatch(cls, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(base := args[0], cls) and (handler := _HANDLERS.get(func)) is not None:
            # A view shares its base's version counter, which an inference tensor lacks.
            is_inference = (
                base.is_inference() if func.is_view else torch.is_inference_mode_enabled()
            )
            with internals.InferenceMode(is_inference), torch.no_grad():
                return handler(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(internals.DispatchKey.CompositeImplicitAutograd):
            with DisableTorchFunctionSubclass():
                return decompose(func, args, kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or any(isinstance(it, cls) for it in written_tensors(func, args, kwargs)):
            raise Error(f"{_NAME} does not support {name}. Use its original_weight_tensor.")
        args, kwargs = tree_map_only(cls, _values, (args, kwargs))
        return func(*args, **kwargs)


to_weight_tensor_with_linear_activation_scale_metadata = (
    WeightTensorWithLinearActivationScaleMetadata.from_float
)


def rebuild_scaled(version: int, state: dict[str, Any]) -> Scaled:
    check_version(version, _NAME, 1, _STATE_VERSION)
    inner, scale = state["original_weight_tensor"], state["scale"]
    tensor = WeightTensorWithLinearActivationScaleMetadata._wrap(inner, scale, False)
    tensor.__setstate__(state)
    return tensor


rebuild_scaled.__module__ = "packmul._unpickling"  # as saved files name it


def _stand_in_for_torchaos_files() -> None:
    """Unless the installed torchao still has the class, and so reads them itself."""
    torchao = find_spec("torchao")
    folders = (torchao and torchao.submodule_search_locations) or []
    if not any(Path(it, "quantization", "linear_activation_scale.py").exists() for it in folders):
        name = f"torchao.quantization.linear_activation_scale.{_NAME}"
        torch.serialization.add_safe_globals(
            [(WeightTensorWithLinearActivationScaleMetadata, name)]
        )


_stand_in_for_torchaos_files()


def _check_scale(operation: str, scale: object, inner: Tensor, inputs: int) -> None:
    if isinstance(scale, Tensor) and scale.is_meta and inner.is_meta:
        scale = torch.ones(scale.shape, device="cpu")
    input_scales.checked(operation, scale, inputs)


def _share_parts(wrapper: Any) -> None:
    """`share_memory_` itself crashes on a subclass that does not expect it."""
    for part in (getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]):
        if hasattr(part, "__tensor_flatten__") and not isinstance(part, PackedTensor):
            _share_parts(part)
        else:
            part.share_memory_()


def _values(weight: Scaled) -> Tensor:
    inner = weight.original_weight_tensor
    dense = inner if type(inner) in (Tensor, torch.nn.Parameter) else inner.dequantize()
    scale = weight.scale.reshape(-1)
    return (dense / (scale[:, None] if weight._is_transposed else scale)).to(weight.dtype)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    linear, kind = torch.nn.functional.linear, WeightTensorWithLinearActivationScaleMetadata
    if isinstance(input, kind) or isinstance(bias, kind) or not isinstance(weight, kind):
        return linear(*tree_map_only(kind, _values, (input, weight, bias)))
    inner, scale = weight.original_weight_tensor, weight.scale.reshape(-1)
    if weight._is_transposed:
        y = linear(input, inner) / scale
        return (y if bias is None else y + bias).to(input.dtype)
    if torch.compiler.is_compiling() or not isinstance(inner, PackedTensor):
        return linear((input / scale).to(input.dtype), inner, bias)
    with exact_unless_chosen():
        if (fused := _fused(inner, scale)) is not None:
            return linear(input, fused, bias)
        return linear((input / scale).to(input.dtype), inner, bias)


def _fused(inner: PackedTensor, scale: Tensor) -> PackedTensor | None:
    """Made anew for each call, so that it follows any change to either."""
    storage, view = inner._storage, inner._geometry
    rectangle = view.rectangle(storage.columns)
    if rectangle is None or storage.additions or not can_use_kernels(storage, scale):
        return None
    if scale.requires_grad or inner.requires_grad or 0 in view.shape:
        return None
    after = storage.columns - rectangle.first_column - rectangle.columns
    scale = scale.float().expand(rectangle.columns)
    if rectangle.columns != storage.columns:
        scale = torch.constant_pad_nd(scale, (rectangle.first_column, after), 1)
    scaled = storage.snapshot()
    scaled.additions = Additions(input_scale=scale)
    return PackedTensor._wrap(scaled, view, inner.dtype)


def _transpose(weight: Scaled, first: int = 0, second: int = 1) -> Scaled:
    if weight.ndim != 2:
        raise Error(f"{_NAME}: only a matrix can be transposed, not {list(weight.shape)}.")
    if first % 2 == second % 2:
        return weight._apply_fn_to_data(Tensor.detach)
    return weight._wrap(weight.original_weight_tensor.t(), weight.scale, not weight._is_transposed)


def _slice(weight: Scaled, dim: int = 0, *bounds: int | None) -> Scaled:
    scale, inputs = weight.scale, 0 if weight._is_transposed else weight.ndim - 1
    if dim % weight.ndim == inputs and scale.numel() != 1:
        scale = aten.slice.Tensor(scale, -1, *bounds)
    inner = aten.slice.Tensor(weight.original_weight_tensor, dim, *bounds)
    return weight._wrap(inner, scale, weight._is_transposed)


def _split(weight: Scaled, sizes: int | Sequence[int], dim: int = 0) -> list[Scaled]:
    parts = torch.empty(weight.shape[dim], device="meta").split(sizes)
    return [_slice(weight, dim, it.storage_offset(), it.storage_offset() + len(it)) for it in parts]


def _to_copy(weight: Scaled, dtype: torch.dtype | None = None, **options: Any) -> Scaled:
    """The scale keeps its precision, which a cast of the model would only spoil."""
    old = weight.original_weight_tensor
    # torchao's subclasses take no `copy=True`.
    inner = old.to(device=options.get("device") or old.device, dtype=dtype or old.dtype)
    inner = inner.clone() if (inner.device, inner.dtype) == (old.device, old.dtype) else inner
    return weight._wrap(inner, weight.scale.to(inner.device, copy=True), weight._is_transposed)


def _copy_(weight: Scaled, source: Tensor, non_blocking: bool = False) -> Scaled:
    """As `load_state_dict` calls it."""
    if not (
        isinstance(source, type(weight))
        and source._is_transposed == weight._is_transposed
        and source.scale.numel() in (1, weight.scale.numel())
    ):
        raise Error(f"copy_: a {_NAME} takes only another, with a scale of the same length.")
    weight.original_weight_tensor.copy_(source.original_weight_tensor)
    weight.scale.copy_(source.scale.reshape(-1).expand(weight.scale.numel()).view_as(weight.scale))
    return weight


_HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    aten.alias.default: lambda weight: weight._apply_fn_to_data(Tensor.detach),
    aten.detach.default: lambda weight: weight._apply_fn_to_data(Tensor.detach),
    aten.clone.default: lambda weight, **_: weight._apply_fn_to_data(Tensor.clone),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda weight, order: _transpose(weight, 0, order[0]),  # as `.T` calls it
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
    aten.dequantize.self: _values,
}
