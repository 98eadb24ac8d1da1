"""The operators that keep the class: views, `clone` and `fill_`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packmul._base.internals import DisableTorchDispatch, InferenceMode, OpOverload
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul.compat.post_quant.scales import EXPONENT_TYPES, Place, as_factors
from packmul.compat.post_quant.weight import Copy, PostQuantWeight, implements
from packmul.tensor.ops.table import decompose

aten = torch.ops.aten
Arguments = tuple[Any, ...]
Options = dict[str, Any]

implements([aten.reshape.default])(decompose)


@implements([aten.detach.default, aten.alias.default])
def alias(op: OpOverload, args: Arguments, kwargs: Options) -> PostQuantWeight:
    return _viewed(args[0], op, args[0]._place)


@implements([aten.view.default, aten._unsafe_view.default, aten.slice.Tensor])
def view(op: OpOverload, args: Arguments, kwargs: Options) -> PostQuantWeight:
    def change(tensor: Tensor) -> Any:
        return op(tensor, *args[1:], **kwargs)

    place = _place_of(args[0])
    with DisableTorchDispatch():
        ghost = torch.empty(place.whole, device="meta").as_strided(*place.view)
        place = Place(place.whole, Geometry.of(change(ghost)))
    return _viewed(args[0], change, place)


@implements([aten.as_strided.default])
def as_strided(op: OpOverload, args: Arguments, kwargs: Options) -> PostQuantWeight:
    weight, shape, strides, *rest = args
    offset = rest[0] if rest else kwargs.get("storage_offset")
    shift = 0 if offset is None else offset - weight.storage_offset()
    whole, old = _place_of(weight)
    new = Geometry(tuple(shape), tuple(strides), old.offset + shift)
    if new._replace(offset=weight.storage_offset() + shift) == Geometry.of(weight):
        return _viewed(weight, Tensor.detach, weight._place)
    for copy in filter(None, weight._copies()):
        steps = zip(old.shape, old.strides, copy.codes.stride(), strict=True)
        if any(size > 1 and logical != stored for size, logical, stored in steps):
            raise Error("as_strided: a PostQuantWeight's copies must lie in row order. Clone it.")
    if new.offset < 0 or new.end() > math.prod(whole):
        raise Error(f"as_strided: the view leaves the {list(whole)} weight, so it has no scales.")

    def change(codes: Tensor) -> Tensor:
        return codes.as_strided(shape, strides, codes.storage_offset() + shift)

    return _viewed(weight, change, Place(whole, new))


@implements([aten.clone.default])
def clone(op: OpOverload, args: Arguments, kwargs: Options) -> PostQuantWeight:
    """A part takes only its own scales along. The codes come out in row order."""
    weight: PostQuantWeight = args[0]
    has_all = weight._place is None or weight._place.has_all()
    copies: list[Copy | None] = [None, None]
    for side, copy in enumerate(weight._copies()):
        if copy is not None:
            codes = copy.codes.clone(memory_format=torch.contiguous_format)
            own = copy if has_all else Copy(codes, weight._own_scales(side == 0))
            copies[side] = Copy(codes, own.scales.clone(), own.block)
    return weight._wrap(copies, weight._orig_dtype, weight._place if has_all else None)


@implements([aten.fill_.Scalar, aten.fill_.Tensor])
def fill_(op: OpOverload, args: Arguments, kwargs: Options) -> PostQuantWeight:
    """Keeps the scales if they can give the value. If not, the view must have them to itself."""
    weight: PostQuantWeight = args[0]
    if weight.is_meta or weight.numel() == 0:
        return weight
    copies = filter(None, weight._copies())
    value = torch.as_tensor(args[1], dtype=torch.float32, device=weight.device).detach()
    if value.ndim:
        raise Error(f"fill_: the value is one number, not a tensor of shape {list(value.shape)}.")
    if any(copy.scales.ndim > 2 and not copy.scales.is_contiguous() for copy in copies):
        raise Error("fill_: the scales of a stack must be contiguous.")
    sides = [weight._side(index == 0) for index, copy in enumerate(weight._copies()) if copy]
    writes: list[tuple[Tensor, Tensor]] = []
    for codes, scales, place in sides:
        factors = as_factors(scales.of_each_value(place))
        new = torch.where(value == 0, value, value / factors).to(codes.dtype)
        if torch.equal(new.float() * factors, value.expand_as(factors)):
            writes.append((codes, new))
    if len(writes) < len(sides):
        writes = []
        for codes, scales, place in sides:
            if (owned := scales.owned(place)) is None:
                raise Error(
                    f"fill_: {args[1]} needs other scales, but this view shares its own with other "
                    "values. Fill whole blocks, or a clone."
                )
            code, scale = _as_code_and_scale(value, owned.dtype)
            writes += [(owned, scale), (codes, code.to(codes.dtype))]
    for target, source in writes:
        target.copy_(source)
    return weight


def _as_code_and_scale(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Inf becomes NaN, as it does when a block is quantized."""
    if dtype not in EXPONENT_TYPES:
        scale = torch.where(value.isfinite() & (value != 0), value.abs(), 1).to(dtype)
        if scale == 0 or scale.isinf():
            raise Error(f"fill_: {dtype} scales cannot hold {float(value):g}.")
        return torch.where(value.isfinite(), value.sign(), torch.nan), scale
    exponent = min(max(math.frexp(float(value))[1] - 1, -127), 127)
    code = torch.where(value.isfinite(), value.double() / 2.0**exponent, torch.nan).float()
    return code, value.new_full((), exponent + 127, dtype=torch.uint8).view(dtype)


def _place_of(weight: PostQuantWeight) -> Place:
    return weight._place or Place.filling(tuple(weight.shape))


def _viewed(
    base: PostQuantWeight, change: Callable[[Tensor], Tensor], place: Place | None
) -> PostQuantWeight:
    # A view shares its base's version counter, which an inference tensor lacks.
    with InferenceMode(base.is_inference()), torch.no_grad():
        copies = [copy and copy._replace(codes=change(copy.codes)) for copy in base._copies()]
        return base._wrap(copies, base._orig_dtype, place)
