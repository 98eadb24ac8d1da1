"""transformers' ResNets. Between their layers, images have their channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention

from packmul._base.internals import buffers_of, modules_of, suggest_memory_format, without_hooks
from packmul._base.precision import precision
from packmul._base.tensors import DTYPES, is_plain, native_vector
from packmul._native import Activation, Weight
from packmul._storage.convolutions import cpu_filters, output_shape
from packmul.devices import cpu
from packmul.devices.weight import Window
from packmul.fusion.blocks import Block
from packmul.fusion.builder import Builder, Reader, _packed
from packmul.fusion.marks import difference
from packmul.models.fusing import MARK
from packmul.tensor import PackedTensor

# A stage takes as many images at a time as have so many pixels, so that they stay in the cache.
_PIECE_PIXELS = 4096
_LAST = torch.channels_last


class Layer:
    """A convolution, its batch norm and perhaps a ReLU, with a residual before that."""

    def __init__(self, build: Builder, it: Reader, activation: Reader | None) -> None:
        build.enter(it, "ResNetConvLayer", "ResNetShortCut")
        self._rectifies = activation is not None and (
            build.enter(activation, "ReLU", "Identity").kind != "Identity"
        )
        self._read_norm(build, build.enter(it.at("normalization"), "BatchNorm2d", library="torch."))
        layer = build.enter(it.at("convolution"), "Conv2d", library="torch.nn.modules.")
        weight = build._parameter(layer, "weight")
        stride, padding, dilation, groups, mode = map(
            layer.setting, ("stride", "padding", "dilation", "groups", "padding_mode")
        )
        if mode != "zeros" or isinstance(padding, str) or build._parameter(layer, "bias") is not None:
            raise layer.refusal("has a bias, or another padding than a number of zeros")
        self.inputs, self.outputs = weight.shape[1] * groups, weight.shape[0]
        self.window = Window(weight.shape[2:], stride, padding, dilation, groups)
        self._filters: list[Weight] = []
        if not isinstance(weight, PackedTensor):
            self._weight = build._values(layer, weight)
        elif filters := cpu_filters(*_packed(layer, weight), groups):
            self._filters = filters
        else:
            raise layer.refusal("has a packed weight that the kernels do not take")

    def _read_norm(self, build: Builder, it: Reader) -> None:
        names = "running_mean", "running_var"
        tensors = [it.watch.item(buffers_of(it.module), name) for name in names]
        tensors += [build._parameter(it, name) for name in ("weight", "bias")]
        if it.setting("training") or any(tensor is None for tensor in tensors):
            raise it.refusal("is in training mode, or lacks its statistics or parameters")
        self._vectors, self._epsilon = [build._values(it, one) for one in tensors], it.setting("eps")
        mean, variance, weight, bias = map(native_vector, self._vectors)
        self._norm = mean, variance, self._epsilon, weight, bias

    def __call__(self, x: Tensor, residual: Tensor | None = None, y: Tensor | None = None) -> Tensor:
        if not self._filters:
            result = self._in_pytorch(x, residual)
            return result if y is None else y.copy_(result)
        if y is None:
            shape = output_shape(x.shape, self.outputs, self.window)
            y = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=_LAST)
        activation = Activation.relu if self._rectifies else None
        cpu.convolution(x, self._filters, self.window, y, None, self._norm, residual, activation)
        return y

    def _in_pytorch(self, x: Tensor, residual: Tensor | None) -> Tensor:
        y = F.conv2d(x.contiguous(memory_format=_LAST), self._weight, None, *self.window[1:])
        mean, variance, weight, bias = self._vectors
        y = F.batch_norm(y, mean, variance, weight, bias, eps=self._epsilon)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if self._rectifies else y


class Residual(NamedTuple):
    """A basic or a bottleneck layer."""

    shortcut: Layer | None
    layers: list[Layer]

    @staticmethod
    def of(build: Builder, it: Reader) -> "Residual":
        build.enter(it, "ResNetBasicLayer", "ResNetBottleNeckLayer")
        *firsts, last = _children(build, it.at("layer"), "Sequential")
        build.enter(last.at("activation"), "Identity")
        layers = [Layer(build, one, one.at("activation")) for one in firsts]
        layers.append(Layer(build, last, it.at("activation")))
        shortcut = build.enter(it.at("shortcut"), "ResNetShortCut", "Identity")
        is_identity = shortcut.kind == "Identity"
        return Residual(None if is_identity else Layer(build, shortcut, None), layers)

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1](x, residual, y)


def _children(build: Builder, it: Reader, kind: str) -> list[Reader]:
    names = modules_of(build.enter(it, kind).module)
    if it.watch.size(names) == 0:
        raise it.refusal("is empty")
    return [it.at(name) for name in names]


def _stage(build: Builder, it: Reader) -> list[Residual]:
    return [Residual.of(build, one) for one in _children(build, it.at("layers"), "Sequential")]


def _run_stage(stage: Sequence[Residual], x: Tensor, layout: torch.memory_format) -> Tensor:
    shape: Sequence[int] = x.shape
    for layer in (layer for residual in stage for layer in residual.layers):
        shape = output_shape(shape, layer.outputs, layer.window)
    y = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=layout)
    count = max(1, _PIECE_PIXELS // x.shape[2:].numel())
    for piece, result in zip(x.split(count), y.split(count), strict=True):
        for residual in stage[:-1]:
            piece = residual(piece)  # noqa: PLW2901
        stage[-1](piece, result)
    return y


class _Images(Block):
    _first: Layer

    def _takes(self, x: Any) -> bool:
        """The module's own forward has the words for what is wrong with other inputs."""
        return (
            isinstance(x, Tensor)
            and is_plain(x)
            and x.dtype in DTYPES
            and x.ndim == 4
            and x.shape[1] == self._first.inputs
            and x.numel() > 0
            and not self.needs_gradients(x)
        )

    def _images(self, module: Any, size: int, random: torch.Generator) -> Tensor:
        x = torch.randn(1, self._first.inputs, size, size, generator=random, device="cpu")
        return x.to(next(module.parameters()).dtype)

    def _trial(self, model: Any) -> str | None:
        """By whole images, since a ReLU leaves lines of zeros."""
        twin = without_hooks(model)
        vars(twin)[MARK] = False
        arguments = self.example(model, torch.Generator().manual_seed(0))
        with torch.no_grad(), precision("exact"):
            ours, theirs = self.run(twin, arguments), twin(**arguments)
        return difference(ours[0].flatten(), theirs[0].flatten())


class Stage(_Images):
    """Serves backbones, and models of which only a part can be fused."""

    def describe(self, build: Builder, it: Reader) -> None:
        self._stage = _stage(build, it)
        self._first = self._stage[0].layers[0]

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        return {"input": self._images(module, 3, random)}

    def run(self, module: Any, arguments: dict[str, Any]) -> Any:
        x = arguments.get("input")
        return _run_stage(self._stage, x, suggest_memory_format(x)) if self._takes(x) else None


class Model(_Images):
    def describe(self, build: Builder, it: Reader) -> None:
        embedder = build.enter(it.at("embedder"), "ResNetEmbeddings")
        stem = embedder.at("embedder")
        self._first = Layer(build, stem, stem.at("activation"))
        pooler = build.enter(embedder.at("pooler"), "MaxPool2d")
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        self._pooling = list(map(pooler.setting, names))
        encoder = build.enter(it.at("encoder"), "ResNetEncoder")
        stages = _children(build, encoder.at("stages"), "ModuleList")
        self._stages = [_stage(build, build.enter(one, "ResNetStage")) for one in stages]

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        return {"pixel_values": self._images(module, 40, random), "output_hidden_states": False}

    def run(self, module: Any, arguments: dict[str, Any]) -> Any:
        if not self._takes(pixels := arguments.get("pixel_values")):
            return None
        has_states, is_dict = (
            getattr(module.config, name) if arguments.get(name) is None else arguments[name]
            for name in ("output_hidden_states", "return_dict")
        )
        layout = suggest_memory_format(pixels)
        pieces = [F.max_pool2d(self._first(one), *self._pooling) for one in pixels.split(1)]
        x = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        states = [x.contiguous(memory_format=layout)] if has_states else []
        for stage in self._stages:
            x = _run_stage(stage, x, layout if has_states or stage is self._stages[-1] else _LAST)
            states += [x] if has_states else []
        output = BaseModelOutputWithPoolingAndNoAttention(x, module.pooler(x), tuple(states) or None)
        return output if is_dict else output.to_tuple()
