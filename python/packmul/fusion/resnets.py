"""transformers' ResNets. Each stage is one chain of convolutions, with their channels last."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads

from packmul._base.internals import buffers_of, modules_of, suggest_memory_format
from packmul._base.precision import current_precision
from packmul._base.tensors import DTYPES, is_plain, native_vector
from packmul._native import Activation, ConvolutionChain, Precision
from packmul._storage.convolutions import cpu_filters, output_shape
from packmul.devices.cpu import native_images
from packmul.devices.weight import Window
from packmul.fusion.blocks import Block
from packmul.fusion.builder import Builder, Reader, _packed
from packmul.tensor import PackedTensor

_LAST = torch.channels_last
_TORCH = "torch.nn.modules."


def _convolution(build: Builder, it: Reader) -> tuple[Any, Window]:
    """Its weight and its window."""
    build.enter(it, "Conv2d", library=_TORCH)
    weight, names = build.parameter(it, "weight"), ("stride", "padding", "dilation")
    if it.setting("padding_mode") != "zeros" or isinstance(it.setting("padding"), str):
        raise it.refusal("has another padding than a number of zeros")
    stride, padding, dilation = (_pair(it, name) for name in names)
    return weight, Window(weight.shape[2:], stride, padding, dilation, it.setting("groups"))


def _pair(it: Reader, name: str) -> tuple[int, ...]:
    """Code that dilates a backbone may assign any spelling that PyTorch takes."""
    if isinstance(value := it.setting(name), list):  # it can change in place
        value = it.watch.answer(partial(tuple, value))
    numbers = tuple(map(int, value if isinstance(value, tuple) else [value]))
    return numbers * 2 if len(numbers) == 1 else numbers


def _batch_norm(build: Builder, it: Reader) -> tuple[list[Tensor], float]:
    """Its mean, variance, weight and bias, and its epsilon."""
    buffers = buffers_of(build.enter(it, "BatchNorm2d", library=_TORCH).module)
    tensors = [it.watch.item(buffers, name) for name in ("running_mean", "running_var")]
    tensors += [build.parameter(it, name) for name in ("weight", "bias")]
    if it.setting("training"):
        raise it.refusal("is in training mode")
    if any(tensor is None for tensor in tensors):
        raise it.refusal("lacks its running statistics or its parameters")
    return [build.values(it, tensor) for tensor in tensors], it.setting("eps")


def _activation(build: Builder, it: Reader) -> Activation | None:
    if it.kind != "Identity":
        return build.activation(it)
    build.enter(it, "Identity")
    return None


def _children(build: Builder, it: Reader, kind: str) -> list[Reader]:
    names = modules_of(build.enter(it, kind).module)
    if it.watch.size(names) == 0:
        raise it.refusal("is empty")
    return [it.at(name) for name in names]


def _inner_type(x: Tensor) -> torch.dtype:
    """In `fast`, a result may have ten times the error of bfloat16."""
    return torch.bfloat16 if current_precision() is Precision.fast else x.dtype


class _Chain:
    """The basic or bottleneck layers of a stage."""

    def __init__(self, build: Builder, stage: Reader) -> None:
        self._chain = ConvolutionChain()
        #: The input and output channels and the window of each convolution but the shortcuts.
        self.layers: list[tuple[int, int, Window]] = []
        x = 0
        for it in _children(build, stage.at("layers"), "Sequential"):
            build.enter(it, "ResNetBasicLayer", "ResNetBottleNeckLayer")
            residual, shortcut = x, build.enter(it.at("shortcut"), "ResNetShortCut", "Identity")
            if shortcut.kind != "Identity":
                residual = self._add(build, shortcut, x, None, None)
                self.layers.pop()
            *firsts, last = _children(build, it.at("layer"), "Sequential")
            for layer in firsts:
                x = self._add(build, layer, x, None, _activation(build, layer.at("activation")))
            build.enter(last.at("activation"), "Identity")
            x = self._add(build, last, x, residual, _activation(build, it.at("activation")))

    def _add(
        self, build: Builder, it: Reader, x: int, residual: int | None, then: Activation | None
    ) -> int:
        layer = build.enter(it, "ResNetConvLayer", "ResNetShortCut").at("convolution")
        weight, window = _convolution(build, layer)
        is_packed = isinstance(weight, PackedTensor)
        if not (is_packed and (filters := cpu_filters(*_packed(layer, weight)))):
            raise layer.refusal("has a weight that is not packed for the kernels")
        vectors, epsilon = _batch_norm(build, it.at("normalization"))
        mean, variance, gain, shift = map(native_vector, vectors)
        self.layers.append((weight.shape[1] * window.groups, weight.shape[0], window))
        bias, norm = build.vector(layer, "bias"), (mean, variance, epsilon, gain, shift)
        return self._chain.add(filters, window, x, residual, bias, norm, then)

    def run(self, x: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
        shape: Sequence[int] = x.shape
        for _, outputs, window in self.layers:
            shape = output_shape(shape, outputs, window)
        y = torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout)
        options = DTYPES[_inner_type(x)], current_precision(), get_num_threads()
        self._chain.run(native_images(x), native_images(y), *options)
        return y


class _Stem:
    """With so few channels its convolution stays in float, and runs in PyTorch."""

    def __init__(self, build: Builder, it: Reader) -> None:
        layer = build.enter(build.enter(it, "ResNetEmbeddings").at("embedder"), "ResNetConvLayer")
        build.enter(layer.at("activation"), "ReLU")
        convolution = layer.at("convolution")
        weight, self._window = _convolution(build, convolution)
        if build.vector(convolution, "bias") is not None or isinstance(weight, PackedTensor):
            raise convolution.refusal("has a bias or a packed weight")
        self._weight, self.inputs = build.values(convolution, weight), it.setting("num_channels")
        self._norm, self._epsilon = _batch_norm(build, layer.at("normalization"))
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        self._pooling = list(map(build.enter(it.at("pooler"), "MaxPool2d").setting, names))

    def run(self, x: Tensor) -> Tensor:
        """The norm joins the weight, and the ReLU comes after the pooling, on fewer values."""
        mean, variance, gain, shift = (vector.float() for vector in self._norm)
        scale = gain * (variance + self._epsilon).rsqrt()
        weight = (self._weight * scale.view(-1, 1, 1, 1)).to(
            self._weight.dtype, memory_format=_LAST
        )
        bias = (shift - mean * scale).to(weight.dtype)
        images = (F.conv2d(one, weight, bias, *self._window[1:]) for one in x.split(1))
        pooled = [F.max_pool2d(image, *self._pooling).relu_() for image in images]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled)


class _OfImages(Block):
    _inputs: int

    def _takes(self, x: Any) -> bool:
        """The module's own forward has the words for what is wrong with other inputs."""
        is_image = isinstance(x, Tensor) and is_plain(x) and x.dtype in DTYPES and x.ndim == 4
        return is_image and x.shape[1] == self._inputs and x.numel() and not self.needs_gradients(x)

    def _images(self, module: Any, size: int, random: torch.Generator) -> Tensor:
        x = torch.randn(1, self._inputs, size, size, generator=random, device="cpu")
        return x.to(next(module.parameters()).dtype)

    def compared(self, result: Any) -> tuple[Any, ...]:
        """Whole images, since a ReLU leaves lines of zeros."""
        return (result[0].flatten(),)


class Stage(_OfImages):
    """Serves backbones, and models of which only a part can be fused."""

    def describe(self, build: Builder, it: Reader) -> None:
        self._chain = _Chain(build, it)
        self._inputs = self._chain.layers[0][0]

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        return {"input": self._images(module, 3, random)}

    def run(self, module: Any, arguments: dict[str, Any]) -> Any:
        x: Any = arguments.get("input")
        return self._chain.run(x, x.dtype, suggest_memory_format(x)) if self._takes(x) else None


class Model(_OfImages):
    def describe(self, build: Builder, it: Reader) -> None:
        self._stem = _Stem(build, it.at("embedder"))
        self._inputs = self._stem.inputs
        encoder = build.enter(it.at("encoder"), "ResNetEncoder")
        stages = _children(build, encoder.at("stages"), "ModuleList")
        self._chains = [_Chain(build, build.enter(stage, "ResNetStage")) for stage in stages]

    def example(self, module: Any, random: torch.Generator) -> dict[str, Any]:
        return {"pixel_values": self._images(module, 40, random), "output_hidden_states": False}

    def run(self, module: Any, arguments: dict[str, Any]) -> Any:
        pixels: Any = arguments.get("pixel_values")
        if not self._takes(pixels):
            return None
        has_states, is_dict = (
            getattr(module.config, name) if arguments.get(name) is None else arguments[name]
            for name in ("output_hidden_states", "return_dict")
        )
        # What the caller sees has the type and the layout that the modules would give.
        seen = pixels.dtype, suggest_memory_format(pixels)
        inner = seen if has_states else (_inner_type(pixels), _LAST)
        states = [self._stem.run(pixels).to(inner[0]).contiguous(memory_format=inner[1])]
        for chain in self._chains:
            x = chain.run(states[-1], *(seen if chain is self._chains[-1] else inner))
            states = [*states, x] if has_states else [x]
        kept: Any = tuple(states) if has_states else None
        # Not by an import, which would need transformers for diffusers' blocks too.
        kind = sys.modules[type(module).__module__].BaseModelOutputWithPoolingAndNoAttention
        output = kind(x, module.pooler(x), kept)
        return output if is_dict else output.to_tuple()
