"""The tensor class, and its table of operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from packmul._base.internals import (
    DisableTorchFunctionSubclass,
    DispatchKey,
    FakeTensor,
    FunctionalTensor,
    OpOverload,
    OpOverloadPacket,
)
from packmul._base.state_versions import check_version
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul.compat.post_quant.scales import (
    EXPONENT_TYPES,
    Pair,
    Place,
    Scales,
    as_factors,
    matrix_shape,
)
from packmul.operands import Operand, quantize_operand
from packmul.operands.schemes import SCHEMES, scheme_of
from packmul.tensor.ops.table import decompose
from packmul.tensor.wrapper import Wrapper, stable_hash
from packmul.training.linear import Quantizer, linear
from packmul.training.recipe import Recipe

_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_CODE_TYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
_FLOAT_INPUTS = Quantizer(Recipe())
_STATE_VERSION = 1

Handler = TypeVar("Handler", bound=Callable[..., Any])
_HANDLERS: dict[object, Callable[..., Any]] = {}


def implements(ops: Iterable[object]) -> Callable[[Handler], Handler]:
    """Makes a function of `(op, args, kwargs)` the handler of these operators.

    `aten.add` stands for all its overloads, such as `aten.add.Tensor`.
    """
    wanted: list[object] = []
    for op in [ops] if isinstance(ops, OpOverload | OpOverloadPacket) else ops:
        is_packet = isinstance(op, OpOverloadPacket)
        wanted += [getattr(op, name) for name in op.overloads()] if is_packet else [op]  # type: ignore[attr-defined]

    def register(handler: Handler) -> Handler:
        for op in wanted:
            if op in _HANDLERS:
                name = getattr(_HANDLERS[op], "__name__", _HANDLERS[op])
                raise RuntimeError(f"PostQuantWeight: {op} is already registered to {name}.")
        _HANDLERS.update(dict.fromkeys(wanted, handler))
        return handler

    return register


class Copy(NamedTuple):
    """A view's codes, with the scales of the whole weight."""

    codes: Tensor
    scales: Tensor
    #: None if the scales' shape tells it.
    block: Pair | None = None


def _scale_property(forward: bool) -> Any:
    name = "_whole_scale_fwd" if forward else "_whole_scale_bwd"

    def read(weight: "PostQuantWeight") -> Tensor | None:
        if weight._place is None or getattr(weight, name) is None:
            return getattr(weight, name)  # type: ignore[no-any-return]
        return weight._own_scales(forward)

    def assign(weight: "PostQuantWeight", scales: Tensor | None) -> None:
        if weight._place is not None:
            raise Error("PostQuantWeight: a view's scales belong to its base. Assign them there.")
        setattr(weight, name, scales)

    return property(read, assign)


class PostQuantWeight(Wrapper):
    """A weight of shape [out, in] as 8-bit floats and their scales, once for each pass.

    Either side may be None. A view keeps the whole weight's scales and its own place among them, so
    its values are right however it cuts the blocks.

    Args:
        block_fwd, block_bwd: the rows and columns that share a scale. Needed only where the scales'
            shape does not tell them, or would suggest 128.
    """

    _weight_fwd: Tensor | None
    _weight_bwd: Tensor | None
    _whole_scale_fwd: Tensor | None
    _whole_scale_bwd: Tensor | None
    _block_fwd: Pair | None = None
    _block_bwd: Pair | None = None
    _orig_dtype: torch.dtype
    #: None unless this is a view.
    _place: Place | None

    _scale_fwd = _scale_property(True)
    _scale_bwd = _scale_property(False)
    implements = staticmethod(implements)
    __deepcopy__ = None  # type: ignore[assignment]  # so that it goes through __reduce_ex__

    def __new__(
        cls,
        weight_fwd: Tensor | None,
        scale_fwd: Tensor | None,
        weight_bwd: Tensor | None,
        scale_bwd: Tensor | None,
        orig_dtype: torch.dtype,
        *,
        block_fwd: Sequence[int] | None = None,
        block_bwd: Sequence[int] | None = None,
    ) -> "PostQuantWeight":
        if weight_fwd is None and weight_bwd is None:
            raise Error("PostQuantWeight: weight_fwd and weight_bwd cannot both be None.")
        if not isinstance(orig_dtype, torch.dtype) or not orig_dtype.is_floating_point:
            raise Error(f"PostQuantWeight: orig_dtype is a float type, not {orig_dtype!r}.")
        copies = (
            _checked(weight_fwd, scale_fwd, block_fwd, True),
            _checked(weight_bwd, scale_bwd, block_bwd, False),
        )
        kinds = [(list(copy.codes.shape), str(copy.codes.device)) for copy in copies if copy]
        if kinds[0] != kinds[-1]:
            raise Error(
                f"PostQuantWeight: both copies are [out, in] and on one device, not {kinds[0]} and "
                f"{kinds[1]}."
            )
        return cls._wrap(copies, orig_dtype, None)

    @classmethod
    def from_float(
        cls, weight: Tensor, format: str = "mxfp8", *, scale_rule: str = "floor"
    ) -> "PostQuantWeight":
        """Both copies of a matrix, in a training format of 8-bit floats."""
        if scheme_of(format).element not in _CODE_TYPES:
            names = ", ".join(name for name, it in SCHEMES.items() if it.element in _CODE_TYPES)
            raise Error(f"from_float: {format} does not hold 8-bit floats. These do: {names}.")
        forward, backward = quantize_operand(
            weight, format, along_columns=True, scale_rule=scale_rule
        )
        assert forward is not None
        assert backward is not None
        kind = _CODE_TYPES[forward.element]
        codes = forward.codes.view(kind), backward.codes.view(kind)
        return cls(codes[0], forward.scales, codes[1], backward.scales, weight.dtype)

    def to_original_precision(self) -> Tensor:
        """The values of the forward copy, or of the backward one if it is alone."""
        values = self.quantized_copy(self._weight_fwd is not None)
        if isinstance(values, Operand):
            values = values.dequantize(self._orig_dtype)
        return values.to(self._orig_dtype).view(self.shape)

    def quantized_copy(self, along_rows: bool) -> Operand | Tensor:
        """The forward or backward copy as a matrix: in float32, if the view cuts its blocks."""
        codes, scales, place = self._side(along_rows)
        codes = codes.detach().reshape(matrix_shape(tuple(codes.shape)))
        own = scales if self._place is None else scales.cropped(place)
        if own is None or not codes.numel():
            factors = as_factors(scales.of_each_value(place)) if codes.numel() else codes.float()
            return codes.float() * factors.view(codes.shape)
        is_exponent = own.grid.dtype in EXPONENT_TYPES
        grid = own.grid.view(torch.uint8) if is_exponent else own.grid.detach().float()
        shape = codes.shape[0], codes.shape[1]
        block = min(own.block[0], shape[0]), min(own.block[1], shape[1])
        return Operand(codes.view(torch.uint8), grid, None, _ELEMENTS[codes.dtype], shape, block)

    @classmethod
    def _wrap(
        cls, copies: Sequence[Copy | None], dtype: torch.dtype, place: Place | None
    ) -> "PostQuantWeight":
        data = next(copy.codes for copy in copies if copy)
        tensor = cls._hollow(
            data.shape,
            dtype,
            data.device,
            strides=data.stride(),
            storage_offset=data.storage_offset(),
            requires_grad=data.requires_grad,
        )
        tensor._weight_fwd, tensor._whole_scale_fwd, tensor._block_fwd = copies[0] or (None,) * 3
        tensor._weight_bwd, tensor._whole_scale_bwd, tensor._block_bwd = copies[1] or (None,) * 3
        is_whole = place is None or (place.has_all() and place.view.shape == place.whole)
        tensor._orig_dtype, tensor._place = dtype, None if is_whole else place
        return tensor

    def _copies(self) -> list[Copy | None]:
        forward = self._weight_fwd, self._whole_scale_fwd, self._block_fwd
        backward = self._weight_bwd, self._whole_scale_bwd, self._block_bwd
        return [None if side[0] is None else Copy(*side) for side in (forward, backward)]  # type: ignore[arg-type]

    def _side(self, forward: bool) -> tuple[Tensor, Scales, Place]:
        if (copy := self._copies()[0 if forward else 1]) is None:
            missing = "forward" if forward else "backward"
            raise Error(
                f"PostQuantWeight: the {missing} pass needs the {missing} copy, which is None."
            )
        place = self._place or Place.filling(tuple(copy.codes.shape))
        return copy.codes, Scales.of(copy.scales, place.whole, forward, copy.block), place

    def _own_scales(self, forward: bool) -> Tensor:
        """Those with which the constructor makes this view's values of its codes."""
        codes, scales, place = self._side(forward)
        if scales.grid.numel() == 1 and scales.grid.dtype not in EXPONENT_TYPES:
            return self._whole_scale_fwd if forward else self._whole_scale_bwd  # type: ignore[return-value]
        if codes.ndim == 2 and (own := scales.cropped(place)) is not None:
            read = Scales.readings(own.grid, tuple(codes.shape), forward)
            if len(read) == 1 and all(
                min(a, size) == min(b, size)
                for a, b, size in zip(read[0].block, own.block, codes.shape, strict=True)
            ):
                return own.grid
        return scales.of_each_value(place)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        forward, backward = (
            copy and f"{copy.codes.dtype} with {copy.scales.dtype} scales"
            for copy in self._copies()
        )
        return (
            f"PostQuantWeight(shape={list(self.shape)}, forward={forward}, backward={backward}, "
            f"orig_dtype={self._orig_dtype}, device={self.device})"
        )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        attributes = dict(vars(self))
        attributes["_place"] = self._place and (self._place.whole, tuple(self._place.view))
        # PyTorch cannot unpickle 8-bit floats.
        types = {
            name: part.dtype
            for name, part in attributes.items()
            if isinstance(part, Tensor) and part.itemsize == 1
        }
        attributes |= {name: attributes[name].detach().view(torch.uint8) for name in types}
        state = {"attributes": attributes, "types": types, "requires_grad": self.requires_grad}
        return rebuild_post_quant, (_STATE_VERSION, state)

    def __tensor_flatten__(self) -> tuple[list[str], dict[str, Any]]:
        scale = "_scale" if self._place is None else "_whole_scale"
        sides = [side for side, copy in zip(("fwd", "bwd"), self._copies(), strict=True) if copy]
        names = [f"{part}_{side}" for side in sides for part in ("_weight", scale)]
        optional = {name: getattr(self, name) for name in ("_place", "_block_fwd", "_block_bwd")}
        present = {name: value for name, value in optional.items() if value is not None}
        return names, {"_orig_dtype": self._orig_dtype, **present}

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Any], metadata: dict[str, Any], outer_size: Any, outer_stride: Any
    ) -> "PostQuantWeight":
        scale = "_whole_scale" if any(it.startswith("_whole") for it in inner) else "_scale"
        copies = [
            None
            if (codes := inner.get(f"_weight_{side}")) is None
            else Copy(codes, inner[f"{scale}_{side}"], metadata.get(f"_block_{side}"))
            for side in ("fwd", "bwd")
        ]
        return cls._wrap(copies, metadata["_orig_dtype"], metadata.get("_place"))

    _stable_hash_for_caching = stable_hash

    @classmethod
    def _intercept(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not torch.nn.functional.linear:
            return NotImplemented
        with DisableTorchFunctionSubclass():
            return _linear(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, it) or it in (FakeTensor, FunctionalTensor) for it in types):
            return NotImplemented
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if (handler := _HANDLERS.get(func)) is not None:
                return handler(func, args, kwargs)
            if func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
                return decompose(func, args, kwargs)
            # No handler, so that a user may still register one that casts too.
            is_move = func is torch.ops.aten._to_copy.default and kwargs.get("device") is not None
            if is_move and kwargs.get("dtype") in (None, args[0].dtype):
                return _moved(args[0], kwargs["device"])
        raise NotImplementedError(
            f"PostQuantWeight does not support {func}. Call to_original_precision() first, or "
            "register a handler with implements."
        )


def _moved(weight: PostQuantWeight, device: torch.device) -> PostQuantWeight:
    copies = [
        it and Copy(it.codes.to(device, copy=True), it.scales.to(device, copy=True), it.block)
        for it in weight._copies()
    ]
    return weight._wrap(copies, weight._orig_dtype, weight._place)


def rebuild_post_quant(version: int, state: dict[str, Any]) -> PostQuantWeight:
    check_version(version, "PostQuantWeight", 1, _STATE_VERSION)
    attributes = dict(state["attributes"])
    attributes |= {name: attributes[name].view(dtype) for name, dtype in state["types"].items()}
    if place := attributes["_place"]:
        attributes["_place"] = Place(place[0], Geometry(*place[1]))
    weight = PostQuantWeight.__tensor_unflatten__(attributes, attributes, None, None)
    vars(weight).update(attributes)
    weight.requires_grad_(state["requires_grad"])
    return weight


rebuild_post_quant.__module__ = "packmul._unpickling"  # as saved files name it


def _checked(
    codes: Tensor | None, scales: Tensor | None, block: Sequence[int] | None, forward: bool
) -> Copy | None:
    side = "fwd" if forward else "bwd"
    if codes is None:
        return None
    if not isinstance(codes, Tensor) or codes.dtype not in _ELEMENTS:
        kind = codes.dtype if isinstance(codes, Tensor) else type(codes).__name__
        raise Error(f"PostQuantWeight: weight_{side} is float8_e4m3fn or float8_e5m2, not {kind}.")
    if not isinstance(scales, Tensor):
        raise Error(f"PostQuantWeight: scale_{side} is a tensor, not {type(scales).__name__}.")
    if scales.device != codes.device and not codes.is_meta:
        raise Error(
            f"PostQuantWeight: weight_{side} is on {codes.device}, but scale_{side} is on "
            f"{scales.device}."
        )
    match block:
        case None:
            pair = None
        case [int(height), int(width)] if min(height, width) > 0:
            pair = height, width
        case _:
            raise Error(f"PostQuantWeight: block_{side} is two positive integers, not {block!r}.")
    Scales.of(scales, tuple(codes.shape), forward, pair)
    return Copy(codes, scales, pair)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, PostQuantWeight) or isinstance(bias, PostQuantWeight):
        raise NotImplementedError("linear: only the weight can be a PostQuantWeight.")
    if weight.ndim != 2:
        raise Error(f"linear: a PostQuantWeight must be [out, in], not {list(weight.shape)}.")
    return linear(input, weight, bias, _FLOAT_INPUTS)
