"""Makes FSDP2 gather the weights of prepared layers quantized.

The sharded parameters stay ordinary. FSDP2's all-gather takes one value in place of each, and a
second one carries the copies: unlike FSDP2's, it can differ from pass to pass, and can add the
backward copies to a module that has stayed unsharded.
"""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from packmul._base.internals import (
    DisableAutocast,
    OpOverload,
    current_graph_task_id,
    disabled_torch_function,
)
from packmul._base.operators import define, library
from packmul._native import Error
from packmul.integrations.distributed.lease import Lease
from packmul.integrations.distributed.shares import Rounding, Share, Transfer
from packmul.operands import Operand
from packmul.operands.schemes import scheme_of
from packmul.tensor.wrapper import Wrapper, stable_hash
from packmul.training.layers import TrainingLayer
from packmul.training.recipe import ROLES

aten = torch.ops.aten


#: A traced graph can carry no object, so it carries a key of this.
_weights: WeakValueDictionary[int, "_Weight"] = WeakValueDictionary()
_keys = count()


class StandIn(Wrapper):
    """What a prepared layer sees as its weight: the shape, dtype and gradient, and no values."""

    _key: Tensor
    _format: str

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(
        cls, key: Tensor, format: str, shape: Any, dtype: torch.dtype, device: torch.device
    ) -> "StandIn":
        self = cls._hollow(shape, dtype, device)
        self._key, self._format = key, format
        return self

    def quantized_copy(self, along_rows: bool) -> Operand:
        if not torch.compiler.is_compiling():
            return _weights[int(self._key)].copy(along_rows)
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
    return [part.clone() for part in _weights[int(key)].copy(along_rows).parts()]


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


class _Weight:
    """FSDP2 takes this for the parameter's local tensor, and calls its hooks."""

    def __init__(self, unit: "_Unit", parameter: Any, layer: TrainingLayer) -> None:
        self.unit, self.parameter, self.layer = unit, parameter, layer
        self.rounding = _rounding(layer)
        self.seed: int | None = None

    def key(self, forward: bool) -> "Key":
        along_rows = forward != self.layer.transposed
        return self, along_rows or scheme_of(self.rounding.format).has_one_copy

    def rows(self) -> Tensor:
        """This rank's, as FSDP2 would have sent them."""
        parameter = self.parameter
        local: Tensor = parameter.sharded_param._local_tensor.detach()
        return local.to(parameter.device, parameter.param_dtype or local.dtype)

    def copy(self, along_rows: bool) -> Operand:
        forward = along_rows != self.layer.transposed
        self.unit.request(forward)  # activation checkpointing asks for more than was foreseen
        transfer, place = self.unit.lease.get()[self.key(forward)]
        return transfer.copies()[place]

    def to(self, *_: Any, **__: Any) -> "_Weight":
        return self

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        return (torch.zeros(1, dtype=self._dtype(), device=self.parameter.device),), None

    def fsdp_post_all_gather(
        self, outputs: Any, facts: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> Any:
        if out is not None:
            return None
        shape, device = self.parameter._orig_size, self.parameter.device
        _weights[number := next(_keys)] = self
        key = torch.tensor(number, device="cpu")
        return StandIn(key, self.rounding.format, shape, dtype, device), [self.unit.lease]

    def _dtype(self) -> torch.dtype:
        return self.parameter.param_dtype or self.parameter.orig_dtype  # type: ignore[no-any-return]


#: A weight, and whether its copy has blocks along the rows.
Key = tuple[_Weight, bool]


class _Unit:
    """The prepared weights that FSDP2 gathers together. All ranks call its methods alike."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.weights: dict[Any, _Weight] = {}
        self.lease: Lease[dict[Key, tuple[Transfer, int]]] = Lease()

    def begin(self) -> None:
        """Before each unshard. It follows whatever has happened to the layers since the last."""
        group = self.group
        if group._all_gather_result is not None:  # prefetched
            return
        if not _is_backward():
            self._choose_weights()
        roundings = [_rounding(weight.layer) for weight in self.weights.values()]
        is_current = roundings == [weight.rounding for weight in self.weights.values()]
        if not group.is_unsharded or not (is_current or _is_backward()):
            self.lease.contents = {}
            if not _is_backward():
                self._choose_roundings(roundings)

    def request(self, forward: bool) -> None:
        """Starts to gather those of a pass's copies that are not here."""
        held = self.lease.get()
        keys = [weight.key(forward) for weight in self.weights.values()]
        if not (missing := [key for key in keys if key not in held]):
            return
        ranks, parts = self.group._all_gather_process_group, []
        for weight, along_rows in missing:
            shape = weight.parameter._orig_size
            share = Share(tuple(shape), weight.rounding, along_rows, ranks.rank(), ranks.size())
            parts.append((share, weight.rows(), weight.seed))
        with torch.inference_mode(False), torch.no_grad(), DisableAutocast():
            transfer = Transfer(parts, ranks)
        held.update((key, (transfer, place)) for place, key in enumerate(missing))

    def _choose_roundings(self, roundings: list[Rounding]) -> None:
        seed = _next_seed() if any(rounding.is_stochastic for rounding in roundings) else 0
        for place, weight in enumerate(self.weights.values()):
            weight.rounding = roundings[place]
            weight.seed = seed + place if weight.rounding.is_stochastic else None

    def _choose_weights(self) -> None:
        for parameter in self.group.fsdp_params:
            layer, weight = _quantizing_layer(parameter), self.weights.get(parameter)
            format = layer and layer.recipe.weight
            if format == (weight and weight.rounding.format):
                continue
            self.group._to_sharded()
            _forget_unsharded(parameter)
            if weight is not None:
                del self.weights[parameter], parameter._packmul_weight
            if layer is not None:
                self.weights[parameter] = _Weight(self, parameter, layer)
                parameter._packmul_weight = self.weights[parameter]
            parameter._init_extensions()


def _quantizing_layer(parameter: Any) -> TrainingLayer | None:
    """Its layer, if all who use the parameter need only the same quantized copies of it."""
    info, mesh = parameter._module_info, parameter.mesh_info
    layers = [info.module, *info.shared_modules]
    if not all(isinstance(layer, TrainingLayer) and layer.recipe.weight for layer in layers):
        return None
    uses = {(layer.recipe, layer.transposed) for layer in layers}
    is_simply_sharded = (
        getattr(mesh, "shard_mesh_size", 1) > 1
        and parameter.fsdp_placement.dim == 0
        and parameter.post_forward_mesh_info in (None, mesh)
        and not parameter.is_dtensor
        and 0 not in parameter._orig_size
    )
    is_weight = {info.param_name, *info.shared_param_names} == {"weight"}
    return layers[0] if len(uses) == 1 and is_weight and is_simply_sharded else None


def _forget_unsharded(parameter: Any) -> None:
    """FSDP2 builds a parameter's buffers once, and then only refills them."""
    if (unsharded := vars(parameter).get("_unsharded_param")) is None:
        return
    if unsharded.grad is not None:
        raise Error(
            f"The weight format of {parameter._param_fqn} has changed while FSDP2 is accumulating "
            "its gradient. Call prepare_training between two steps."
        )
    del parameter._unsharded_param
    parameter.all_gather_outputs = []


def _rounding(layer: TrainingLayer) -> Rounding:
    recipe = layer.recipe
    is_stochastic = layer.training and recipe.is_stochastic("weight")
    return Rounding(str(recipe.weight), recipe.scale_rule, is_stochastic)


def _next_seed() -> int:
    """What the next layer will draw. Using it up would upset a checkpoint's second run."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**62, (len(ROLES),), device="cpu")[ROLES.index("weight")])


def _is_backward() -> bool:
    return current_graph_task_id() != -1


def local_tensor(original: Callable[[Any], object], self: Any) -> object:
    return vars(self).get("_packmul_weight") or original(self)


def unshard(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if (unit := vars(self).get("_packmul_unit")) is None:
        unit = self._packmul_unit = _Unit(self)
    unit.begin()
    original(self, *args, **kwargs)
    if unit.weights and (self.is_unsharded or self._all_gather_result is not None):
        unit.request(forward=self._training_state.name != "PRE_BACKWARD")
