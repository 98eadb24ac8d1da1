"""The `torch.ops.packmul` operators, which stand for the kernels in traced graphs.

Each takes a packed view as its storage's tensors, their signature, and the view's sizes, strides
and offset.
"""

from collections.abc import Callable, Sequence
from ctypes import c_uint8
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from packmul._base.internals import DisableAutocast, len_torch_dispatch_stack
from packmul._base.operators import define, library
from packmul._base.tensors import DTYPES, check_dtype, dense_values, mixed_devices_error
from packmul._native import Error, Weight
from packmul._storage import convolutions, products
from packmul._storage.geometry import Geometry
from packmul._storage.picks import unpicked
from packmul._storage.signature import Signature
from packmul._storage.storage import Storage, are_aligned, is_aligned
from packmul.devices import cpu
from packmul.devices.weight import Window


def can_use_kernels(storage: Storage, *operands: Tensor | None) -> bool:
    """A mode that is still active in a handler is tracing, and would not see what a kernel does."""
    return (
        not len_torch_dispatch_stack()
        and storage.is_readable()
        and all(operand is None or storage.kernels.is_plain(operand) for operand in operands)
    )


def linear(x: Tensor, storage: Storage, matrix: Geometry, bias: Tensor | None) -> Tensor:
    if can_use_kernels(storage, x, bias):
        return products.linear(x, storage, matrix, bias)
    return _call("linear", storage, matrix, x, bias)


def batched_linear(x: Tensor, storage: Storage, batch: Geometry) -> Tensor:
    if can_use_kernels(storage, x):
        return products.batched_linear(x, storage, batch)
    return _call("batched_linear", storage, batch, x)


def scaled_sum(
    x: Tensor, storage: Storage, view: Geometry, bias: Tensor, beta: float, alpha: float
) -> Tensor:
    if can_use_kernels(storage, x, bias):
        return products.scaled_sum(x, storage, view, bias, beta, alpha)
    return _call("scaled_sum", storage, view, x, bias, beta, alpha)


def grouped_linear(x: Tensor, storage: Storage, stack: Geometry, offsets: Tensor) -> Tensor:
    if can_use_kernels(storage, x, offsets):
        return products.grouped_linear(x, storage, stack, offsets.tolist())
    return _call("grouped_linear", storage, stack, x, offsets)


def convolution(
    x: Tensor, storage: Storage, view: Geometry, bias: Tensor | None, window: Window, last: bool
) -> Tensor:
    """`last` says whether the result has its channels last."""
    if can_use_kernels(storage, x, bias):
        return convolutions.convolution(x, storage, view, bias, window, last)
    return _call("convolution", storage, view, x, bias, *window[1:], last)


def transposed_convolution(
    x: Tensor, storage: Storage, view: Geometry, shape: Sequence[int], window: Window, last: bool
) -> Tensor:
    if can_use_kernels(storage, x):
        return convolutions.transposed_convolution(x, storage, view, shape, window, last)
    return _call("transposed_convolution", storage, view, x, list(shape), *window[1:], last)


def uint8_linear(storage: Storage, matrix: Geometry, *arguments: object) -> Tensor:
    return _call("uint8_linear", storage, matrix, *arguments)


def embedding(storage: Storage, table: Geometry, indices: Tensor, dtype: torch.dtype) -> Tensor:
    if can_use_kernels(storage, indices):
        return products.look_up("embedding", storage, table, indices, dtype)
    return _call("embedding", storage, table, indices, dtype)


def dequantize(storage: Storage, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    if dtype not in DTYPES:
        return dequantize(storage, geometry, torch.float32).to(dtype)
    if not can_use_kernels(storage):
        return _call("dequantize", storage, geometry, dtype)
    return _compact(storage.values("dequantize", geometry, dtype))


def _compact(values: Tensor) -> Tensor:
    return values if values.nbytes == values.untyped_storage().nbytes() else values.clone()


def as_arguments(storage: Storage, view: Geometry) -> tuple[list[Tensor], str, list[int]]:
    return list(storage.parts().values()), Signature.of(storage).text(), view.numbers()


def _call(name: str, storage: Storage, geometry: Geometry, *arguments: object) -> Tensor:
    weight = as_arguments(storage, geometry)
    result: Tensor = getattr(torch.ops.packmul, name).default(*weight, *arguments)
    return result


@lru_cache(maxsize=4096)
def _borrowed(text: str, address: int, size: int, owner: ref[UntypedStorage]) -> Storage:
    """The tiles alone, in memory that it does not own.

    It keeps the check of sparse indices and the norms of the columns from call to call. Those hold
    only for the `owner`, and not for the next tensor at this address.
    """
    tiles = torch.frombuffer((c_uint8 * size).from_address(address), dtype=torch.uint8)
    return Storage.of_tiles(tiles, Signature.parse(text).header)


@lru_cache(maxsize=4096)
def _whole_weight(
    text: str, address: int, size: int, owner: ref[UntypedStorage], *view: int
) -> Weight | None:
    """What the CPU's kernel takes as it is, if the view is all of some dense tiles."""
    format, rows, columns, _ = Signature.parse(text).header
    if format.is_sparse or not is_aligned(address) or view != (rows, columns, columns, 1, 0):
        return None
    weight = _borrowed(text, address, size, owner).weight
    return weight if isinstance(weight, Weight) else None


def _with_shortcut(on_data: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """At one row the weights evict Python from the caches, and each step takes a microsecond."""

    def linear_on_data(
        weight: list[Tensor], text: str, view: list[int], x: Tensor, bias: Tensor | None
    ) -> Tensor:
        tiles = weight[0]
        if (
            len(weight) == 1
            and tiles.is_cpu
            and tiles.dtype is torch.uint8
            and tiles.is_contiguous()
            and x.is_cpu
            and (bias is None or bias.is_cpu)
        ):
            owner = ref(tiles.untyped_storage())
            whole = _whole_weight(text, tiles.data_ptr(), tiles.numel(), owner, *view)
            if whole is not None:
                return cpu.linear(x, whole, bias)
        return on_data(weight, text, view, x, bias)

    return linear_on_data


def _define(signature: str, run: Callable[..., Tensor], describe: Callable[..., Tensor]) -> str:
    name, _, arguments = signature.partition("(")

    def on_data(weight: list[Tensor], text: str, view: list[int], *rest: object) -> Tensor:
        tiles = weight[0]
        if tiles.is_cpu and tiles.dtype == torch.uint8 and are_aligned(tiles):
            storage = _borrowed(text, tiles.data_ptr(), tiles.numel(), ref(tiles.untyped_storage()))
            if len(weight) > 1:
                storage = Signature.parse(text).storage(weight, storage)
        else:
            storage = Signature.parse(text).storage(weight)
        for operand in rest:
            if isinstance(operand, Tensor) and operand.device != storage.device:
                raise mixed_devices_error(name, "an operand", operand.device, storage.device)
        with DisableAutocast():
            return run(storage, Geometry.of_numbers(view), *rest)

    def on_shapes(weight: list[Tensor], text: str, view: list[int], *rest: object) -> Tensor:
        return describe(weight[0], Geometry.of_numbers(view).shape, *rest)

    schema = f"{name}(Tensor[] weight, str layout, SymInt[] view, {arguments} -> Tensor"
    waits = [torch.Tag.cudagraph_unsafe] if name == "grouped_linear" else []  # for its offsets
    define(schema, _with_shortcut(on_data) if name == "linear" else on_data, on_shapes, *waits)
    return name


def _describe_product(tiles: Tensor, shape: Sequence[int], x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[-2])


def _define_product(signature: str, run: Callable[..., Tensor]) -> None:
    """The input's gradient is the same product with the matrices transposed."""
    name = _define(signature, run, _describe_product)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, ctx.layout, ctx.view, _, *extra = inputs
        ctx.count, ctx.extra_types = len(weight), [getattr(one, "dtype", None) for one in extra]
        ctx.save_for_backward(*weight, *([None] if name == "linear" else extra))

    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        weight, extra = list(ctx.saved_tensors[: ctx.count]), ctx.saved_tensors[ctx.count :]
        swapped = Geometry.of_numbers(ctx.view).swapped().numbers()
        operator = getattr(torch.ops.packmul, name).default
        of_x = operator(weight, ctx.layout, swapped, gradient, *extra)
        of_extra = [
            gradient.sum_to_size(gradient.shape[-1]).to(dtype) if is_needed else None
            for dtype, is_needed in zip(ctx.extra_types, ctx.needs_input_grad[4:], strict=True)
        ]
        return [None] * ctx.count, None, None, of_x, *of_extra

    torch.library.register_autograd(
        f"packmul::{name}", backward, setup_context=remember, lib=library
    )


_define_product(
    "linear(Tensor input, Tensor? bias)",
    lambda storage, matrix, x, bias: products.linear(x, *unpicked(storage, matrix), bias),
)
_define_product(
    "batched_linear(Tensor input)",
    lambda storage, batch, x: products.batched_linear(x, storage, batch),
)
_define_product(
    "grouped_linear(Tensor input, Tensor offsets)",
    lambda storage, stack, x, ends: products.grouped_linear(x, storage, stack, ends.tolist()),
)


def _remember_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, ctx.layout, ctx.view, _, bias, ctx.beta, ctx.alpha = inputs
    ctx.bias_shape, ctx.bias_type = bias.shape, bias.dtype
    ctx.save_for_backward(*weight)


def _backward_of_sum(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    weight, view = list(ctx.saved_tensors), Geometry.of_numbers(ctx.view).swapped()
    arguments = weight, ctx.layout, view.numbers(), gradient * ctx.alpha
    if len(view.shape) == 3:
        of_x = torch.ops.packmul.batched_linear.default(*arguments)
    else:
        of_x = torch.ops.packmul.linear.default(*arguments, None)
    of_bias = (gradient * ctx.beta).sum_to_size(ctx.bias_shape).to(ctx.bias_type)
    return [None] * len(weight), None, None, of_x, of_bias, None, None


# One operator, since a graph could not check the product against a sum that it makes itself.
_define(
    "scaled_sum(Tensor input, Tensor bias, float beta, float alpha)",
    lambda storage, view, x, *rest: products.scaled_sum(x, storage, view, *rest).contiguous(),
    _describe_product,
)
torch.library.register_autograd(
    "packmul::scaled_sum", _backward_of_sum, setup_context=_remember_sum, lib=library
)


def _define_convolution(
    name: str, second: str, run: Callable[..., Tensor], shape_of: Callable[..., Sequence[int]]
) -> None:
    """The input's gradient is the other of the two convolutions."""

    def on_data(storage: Storage, view: Geometry, x: Tensor, extra: Any, *rest: Any) -> Tensor:
        return run(x, storage, view, extra, Window(view.shape[2:], *rest[:-1]), rest[-1])

    def describe(_: Tensor, shape: Sequence[int], x: Tensor, extra: Any, *rest: Any) -> Tensor:
        sizes = shape_of(x, extra, shape[0], Window(shape[2:], *rest[:-1]))
        return convolutions.empty_images(x, sizes, rest[-1])

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, ctx.layout, ctx.view, x, extra, *ctx.rest = inputs
        ctx.shape, ctx.bias_type = list(x.shape), getattr(extra, "dtype", None)
        ctx.save_for_backward(*weight)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        weight, of_bias = list(ctx.saved_tensors), None
        arguments = weight, ctx.layout, ctx.view, gradient
        if name == "convolution":
            of_x = torch.ops.packmul.transposed_convolution(*arguments, ctx.shape, *ctx.rest)
        else:
            of_x = torch.ops.packmul.convolution(*arguments, None, *ctx.rest)
        if ctx.bias_type is not None:
            of_bias = gradient.sum([0, *range(2, gradient.ndim)]).to(ctx.bias_type)
        return [None] * len(weight), None, None, of_x, of_bias, *[None] * len(ctx.rest)

    window = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
    _define(f"{name}(Tensor input, {second}, {window}, bool channels_last)", on_data, describe)
    torch.library.register_autograd(
        f"packmul::{name}", backward, setup_context=remember, lib=library
    )


_define_convolution(
    "convolution",
    "Tensor? bias",
    convolutions.convolution,
    lambda x, _, outputs, window: convolutions.output_shape(x.shape, outputs, window),
)
_define_convolution(
    "transposed_convolution",
    "SymInt[] shape",
    convolutions.transposed_convolution,
    lambda _, shape, *rest: shape,
)
_UINT8_ARGUMENTS = (
    "Tensor input, Tensor? bias, float input_scale, int input_zero_point, float? output_scale, "
    "int output_zero_point, bool relu"
)


def _run_uint8(
    storage: Storage, matrix: Geometry, x: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    """Scripted modules call the operator with whatever they are given."""
    if x.dtype != torch.uint8 or x.ndim == 0 or storage.additions is not None:
        raise Error("uint8_linear: it takes rows of uint8, and a weight without additions.")
    if bias is not None:
        check_dtype("uint8_linear", "the bias", bias.dtype)
        bias = dense_values("uint8_linear", "the bias", bias).reshape(-1)
    return products.uint8_linear(
        storage, matrix, dense_values("uint8_linear", "the input", x), bias, *rest
    )


def _describe_uint8(tiles: Tensor, shape: Sequence[int], x: Tensor, *rest: Any) -> Tensor:
    output_scale = rest[3]
    dtype = torch.float32 if output_scale is None else torch.uint8
    return x.new_empty(*x.shape[:-1], shape[0], dtype=dtype)


_define(f"uint8_linear({_UINT8_ARGUMENTS})", _run_uint8, _describe_uint8)
# What a tracer sees first: it takes the packed tensor itself, whose handler calls the one above.
library.define(f"uint8_linear_of(Tensor weight, {_UINT8_ARGUMENTS}) -> Tensor")
_define(
    "embedding(Tensor indices, ScalarType dtype)",
    lambda storage, table, *rest: products.look_up("embedding", storage, table, *rest),
    lambda _, shape, indices, dtype: indices.new_empty((*indices.shape, *shape[1:]), dtype=dtype),
)
_define(
    "dequantize(ScalarType dtype)",
    lambda storage, view, dtype: _compact(storage.values("dequantize", view, dtype).contiguous()),
    lambda tiles, shape, dtype: tiles.new_empty(shape, dtype=dtype),
)
