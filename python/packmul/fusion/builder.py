"""Turns modules into the operators of a program, and notes all that it reads from them."""

from collections.abc import Collection
from functools import partial
from types import MethodType
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packmul._base.internals import (
    IS_UNDER_FSDP,
    forward_hooks_of,
    forward_pre_hooks_of,
    modules_of,
    parameters_of,
)
from packmul._base.tensors import (
    DTYPES,
    NativeMatrix,
    NativeVector,
    is_plain,
    native_matrix,
    native_vector,
)
from packmul._native import Activation, Node, ProgramBuilder, Weight
from packmul._storage.geometry import Geometry
from packmul._storage.products import cpu_stack
from packmul._storage.storage import Storage
from packmul.devices import cpu
from packmul.fusion.watch import Watch
from packmul.tensor import PackedTensor

_ACTIVATIONS = {
    "SiLU": Activation.silu,
    "SiLUActivation": Activation.silu,
    "GELUActivation": Activation.gelu,
    "GELUTanh": Activation.gelu_tanh,
    "NewGELUActivation": Activation.gelu_tanh,
    "QuickGELUActivation": Activation.quick_gelu,
    "ReLU": Activation.relu,
}
_KNOWN_LIBRARIES = "torch.nn.modules.", "transformers.", "diffusers.models."
_PEFT_LORA = "peft.tuners.lora.layer"
# transformers leaves these in place, and they do nothing unless a call asks for their outputs.
_CAPTURING_HOOKS = "transformers.utils.output_capturing"


class UnfusableError(Exception):
    """Its message is the reason, for the report."""


class Reader:
    """A module, whose attributes are watched as they are read."""

    def __init__(self, module: nn.Module, name: str, watch: Watch) -> None:
        self.module, self.name, self.watch = module, name, watch
        self.kind = type(module).__name__
        watch.reach_through(module)

    def refusal(self, reason: str) -> UnfusableError:
        return UnfusableError(f"{self.name} {reason}")

    def setting(self, name: str) -> Any:
        return self.watch.item(vars(self.module), name)

    def child(self, name: str) -> "Reader":
        return Reader(self.watch.item(modules_of(self.module), name), name, self.watch)

    def at(self, path: str) -> "Reader":
        """A descendant, named by its path."""
        it = self
        for name in path.split("."):
            if modules_of(it.module).get(name) is None:
                self.watch.size(modules_of(it.module))
                raise UnfusableError(f"it has no {path}")
            it = it.child(name)
        it.name = path
        return it

    def optional(self, name: str) -> "Reader | None":
        """A child that the module's `forward` calls if it is there."""
        return None if (it := self.child(name)).module is None else it

    def has(self, name: str) -> bool:
        """Adding a child would not make the module's `forward` call it, so this is not watched."""
        return name in modules_of(self.module)

    def has_hooks(self) -> bool:
        """Those that run after its `forward`."""
        hooks = forward_hooks_of(self.module)
        self.watch.size(hooks)
        return any(getattr(it, "__module__", None) != _CAPTURING_HOOKS for it in hooks.values())

    def is_intercepted(self) -> bool:
        """Whether something runs before its `forward`, or in its place, as offloading does."""
        attributes = vars(self.module)
        self.watch.size(attributes)
        self.watch.attribute(self.module, "__class__")
        is_wrapped = IS_UNDER_FSDP in attributes
        if "forward" in attributes:  # diffusers and accelerate leave it there as they remove a hook
            is_wrapped |= self.watch.answer(partial(_has_another_forward, ref(self.module)))
        return self.watch.size(forward_pre_hooks_of(self.module)) > 0 or is_wrapped


def _has_another_forward(weak_module: ref[Any]) -> bool:
    """A question, since holding its `forward` would keep the module alive."""
    module = weak_module()
    return module is None or bool(module.forward != MethodType(type(module).forward, module))


def _lora_state(weak_layer: ref[Any]) -> tuple[tuple[str, float], ...] | None:
    """The adapters in effect with their scalings, or None if they are more than plain LoRAs."""
    if (layer := weak_layer()) is None:
        return None
    if layer.disable_adapters:
        return None if layer.merged else ()
    names = [] if layer.merged else [it for it in layer.active_adapters if it in layer.lora_A]
    if any(it in layer.lora_variant for it in names):
        return None
    return tuple((it, layer.scaling[it]) for it in names)


class Builder:
    """Each method raises `UnfusableError` unless the operators do just what the module does."""

    def __init__(self) -> None:
        self.operators = ProgramBuilder()
        #: The table and the name of each parameter that the program reads.
        self.parameters: list[tuple[dict[str, Tensor], str]] = []
        #: Of the modules that the program stands for.
        self.classes: list[type[nn.Module]] = []
        #: The heads and the head size of the last attention.
        self.cache_shape = 0, 0

    def enter(self, it: Reader, *kinds: str, library: str | None = None) -> Reader:
        """For a module that will not be called. Its class's name ends as one of the kinds."""
        libraries = library or _KNOWN_LIBRARIES
        if not (it.kind.endswith(kinds) and type(it.module).__module__.startswith(libraries)):
            raise it.refusal(f"is a {it.kind}, for which there is no operator")
        if it.is_intercepted() or it.has_hooks():
            raise it.refusal("has a hook, or a forward of its own")
        self.classes.append(type(it.module))
        return it

    def enter_all_but(self, it: Reader, paths: Collection[str], prefix: str = "") -> None:
        """Enters the descendants off these paths, which may only hold others or drop out values."""
        if it.setting("training"):
            raise UnfusableError("it is in training mode")
        for name, module in modules_of(it.module).items():
            if module is None or (path := prefix + name) in paths:
                continue
            child = it.child(name)
            child.name = path
            is_on_a_path = any(other.startswith(f"{path}.") for other in paths)
            self.enter(child, *(("",) if is_on_a_path else ("Dropout", "DropPath", "Identity")))
            self.enter_all_but(child, paths, f"{path}.")

    def norm(self, it: Reader, x: Node, offset: float = 0) -> Node:
        centers = isinstance(self.enter(it, "RMSNorm", "LayerNorm").module, nn.LayerNorm)
        epsilon = it.setting("eps" if "eps" in vars(it.module) else "variance_epsilon")
        if (weight := self.vector(it, "weight")) is None or epsilon is None:
            raise it.refusal("has no weight or no epsilon")
        bias = self.vector(it, "bias") if centers else None
        return self.operators.norm(x, weight, epsilon, offset, centers, bias)

    def activation(self, it: Reader) -> Activation:
        if it.kind == "GELU":
            is_exact = self.enter(it, it.kind).setting("approximate") == "none"
            return Activation.gelu if is_exact else Activation.gelu_tanh
        if it.kind not in _ACTIVATIONS:
            raise it.refusal(f"is a {it.kind}, for which there is no operator")
        return _ACTIVATIONS[self.enter(it, it.kind).kind]

    def no_dropout(self, it: Reader, rate: str = "p") -> None:
        if it.setting("training") and it.setting(rate):
            raise it.refusal("drops out values, as the model is in training mode")

    def skip_dropout(self, it: Reader) -> None:
        self.no_dropout(self.enter(it, "Dropout", "Identity"))

    def linear(self, it: Reader, x: Node, part: int = 0, parts: int = 1) -> Node:
        """One of several equal parts of a layer's outputs, or all."""
        if type(it.module).__module__ == _PEFT_LORA:
            return self._with_loras(self.enter(it, "Linear", library=_PEFT_LORA), x, part, parts)
        is_transposed = self.enter(it, "Linear", "Conv1D").kind == "Conv1D"
        return self.product(it, x, part, parts, is_transposed=is_transposed)

    def product(
        self, it: Reader, x: Node, part: int = 0, parts: int = 1, *, is_transposed: bool = False
    ) -> Node:
        """With the module's weight and bias."""
        weight = self.parameter(it, "weight")
        if weight is None or weight.ndim != 2:
            raise it.refusal("has no matrix as its weight")
        count = weight.shape[is_transposed] // parts
        outputs = slice(part * count, (part + 1) * count)
        bias = self.vector(it, "bias", outputs)
        if not isinstance(weight, PackedTensor):
            matrix = self.values(it, weight)
            fields = native_matrix((matrix.t() if is_transposed else matrix)[outputs])
            return self.operators.dense_linear(x, fields, bias)
        return self.operators.linear(x, _operand(it, weight, outputs, is_transposed), bias)

    def matrix(self, it: Reader) -> Weight:
        """The module's packed weight."""
        weight = self.parameter(it, "weight")
        if not isinstance(weight, PackedTensor) or weight.ndim != 2:
            raise it.refusal("has no packed matrix as its weight")
        return _operand(it, weight, slice(0, len(weight)), is_transposed=False)

    def scale_columns(self, it: Reader, name: str, x: Node) -> Node:
        if (factors := self.vector(it, name)) is None:
            raise it.refusal(f"has no {name}")
        return self.operators.scale_columns(x, factors)

    def table(self, it: Reader) -> NativeMatrix:
        """The weight of a small embedding. The watch keeps a packed one's values."""
        weight = self.parameter(self.enter(it, "Embedding"), "weight")
        if it.setting("max_norm") is not None:
            raise it.refusal("limits its norms")
        if isinstance(weight, PackedTensor):
            weight = F.embedding(torch.arange(len(weight), device=weight.device), weight.detach())
        return native_matrix(self.values(it, weight))

    def stack(self, it: Reader, name: str) -> Weight:
        weight = self.parameter(it, name)
        is_stack = isinstance(weight, PackedTensor) and weight.ndim == 3
        found = cpu_stack(*_packed(it, weight)) if is_stack else None
        if found is None or found[1]:
            raise it.refusal(f"has a {name} that is not packed as one stack")
        return found[0]

    def _with_loras(self, it: Reader, x: Node, part: int, parts: int) -> Node:
        loras = it.watch.answer(partial(_lora_state, ref(it.module)))
        if loras is None:
            raise it.refusal("has an adapter that is no plain LoRA")
        y = self.linear(it.child("base_layer"), x, part, parts)
        for name, scaling in loras:
            self.skip_dropout(it.child("lora_dropout").child(name))
            down = self.linear(it.child("lora_A").child(name), x)
            up = self.linear(it.child("lora_B").child(name), down, part, parts)
            y = self.operators.add(y, up, scaling)
        return y

    def parameter(self, it: Reader, name: str) -> Any:
        table = parameters_of(it.module)
        if name not in table and getattr(it.module, name, None) is not None:
            raise it.refusal(f"has a {name} that is no parameter")
        if isinstance(tensor := table.get(name), PackedTensor):
            it.watch.packed(table, name)
        else:
            it.watch.item(table, name)
        if tensor is not None:
            self.parameters.append((table, name))
        return tensor

    def vector(self, it: Reader, name: str, part: slice = slice(None)) -> NativeVector | None:
        if (tensor := self.parameter(it, name)) is None:
            return None
        if tensor.ndim != 1:
            raise it.refusal(f"has a {name} that is no vector")
        return native_vector(self.values(it, tensor)[part])

    def values(self, it: Reader, tensor: Tensor) -> Tensor:
        if not _is_readable(tensor):
            it.watch.answer(partial(_is_readable, tensor))
            raise it.refusal("has a parameter that is not 16- or 32-bit floats on the CPU")
        it.watch.memory(tensor)
        return tensor.detach()


def _operand(it: Reader, weight: PackedTensor, rows: slice, is_transposed: bool) -> Weight:
    storage, view = _packed(it, weight)
    view = view.transposed() if is_transposed else view
    view = view.narrowed(rows.start, rows.stop - rows.start)
    found, runs_across = storage.operands("linear", view)
    if len(found) != 1 or runs_across:
        raise it.refusal("has a weight that is packed along its outputs, or a strided view")
    matrix: Weight = found[0]
    return matrix


def _packed(it: Reader, weight: PackedTensor) -> tuple[Storage, Geometry]:
    storage = weight._storage
    if type(storage) is not Storage or storage.kernels is not cpu or storage.weight is None:
        raise it.refusal("has a weight that the CPU's kernels do not hold")
    return storage, weight._geometry


def _is_readable(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in DTYPES
