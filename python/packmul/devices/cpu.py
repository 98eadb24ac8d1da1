"""Hands dense tensors to the extension, which has the CPU's kernels and all the repacking."""

import os
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, get_num_threads

from packmul import _native
from packmul._base.precision import current_precision
from packmul._base.tensors import DTYPES, allocate, native_matrix, native_vector
from packmul._base.tensors import is_plain as is_plain  # one of the `Kernels`
from packmul._native import DType, Format, Weight
from packmul.devices.weight import MatrixAdditions, Window


def quantize(values: Tensor, format: Format, importance: Tensor | None = None) -> Weight:
    weights = None if importance is None else native_matrix(importance)
    return Weight.quantize(native_matrix(values), format, weights, get_num_threads())


def group_count(format: Format, columns: int) -> int:
    """A row's last group may be short."""
    return -(-columns // format.group_values)


def sparsify(
    values: Tensor,
    block: tuple[int, int] = (1, 4),
    sparsity: float = 0.0,
    importance: Tensor | None = None,
    scales: Tensor | bool = False,
) -> Weight:
    """`scales` has one for each row, or says whether all rows are to get the same."""
    return Weight.sparsify(
        native_matrix(values),
        *block,
        sparsity,
        None if importance is None else native_vector(importance),
        scales is True,
        None if isinstance(scales, bool) else native_vector(scales),
        get_num_threads(),
    )


def converted(weight: Weight, format: Format) -> Weight:
    """The same view if it has this format. Otherwise both are int8, dense or sparse."""
    return weight if weight.format == format else weight.converted(format, get_num_threads())


def from_blocks(blocks: NDArray[np.uint8], format: Format, rows: int, columns: int) -> Weight:
    return Weight.from_blocks(blocks, format, rows, columns, get_num_threads())


def to_blocks(weight: Weight) -> Tensor:
    blocks = allocate((weight.blocks_size(),), torch.uint8)
    weight.to_blocks(blocks.numpy(), get_num_threads())
    return blocks


def from_codes(codes: Tensor, scales: Tensor, zeros: Tensor | None, format: Format) -> Weight:
    """All are matrices: the scales of floats, and the others of uint8."""
    rows, columns = codes.shape
    points = None if zeros is None else _flat(zeros)
    threads = get_num_threads()
    return Weight.from_codes(
        _flat(codes), native_matrix(scales), points, format, rows, columns, threads
    )


def to_codes(weight: Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    groups = weight.rows, group_count(weight.format, weight.columns)
    codes = allocate((weight.rows, weight.columns), torch.uint8)
    scales = allocate(groups, torch.float32)
    zeros = allocate(groups, torch.uint8) if weight.format.has_zero_points else None
    points = None if zeros is None else _flat(zeros)
    weight.to_codes(_flat(codes), native_matrix(scales), points, get_num_threads())
    return codes, scales, zeros


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    values = allocate((weight.rows, weight.columns), dtype)
    weight.dequantize(native_matrix(values), get_num_threads())
    return values


def dequantize_rows(weight: Weight, indices: Tensor, dtype: torch.dtype) -> Tensor:
    values = allocate((*indices.shape, weight.columns), dtype)
    flat = np.ascontiguousarray(indices.numpy(), dtype=np.int64).reshape(-1)
    rows = values.view(flat.size, weight.columns)
    weight.dequantize_rows(flat, native_matrix(rows), get_num_threads())
    return values


def with_additions(weight: Weight, additions: MatrixAdditions) -> Weight:
    channels, scale, order, adapters, delta = additions
    if delta is not None and delta.dtype not in DTYPES:
        delta = delta.float()
    factors = None
    if adapters is not None:
        down, up, gains = adapters
        factors = native_matrix(down), native_matrix(up), native_vector(gains)
    whole = weight.with_additions(
        None if scale is None else native_vector(scale),
        None if order is None else np.ascontiguousarray(order.numpy()),
        factors,
        None if delta is None else native_matrix(delta),
        (adapters, delta),
    )
    return whole.slice(0, weight.rows, channels.start, channels.stop - channels.start)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """x * weight^T + bias, or x * weight + bias, in x's dtype.

    All tensors are plain and of a supported dtype, and the bias is 1-D.
    """
    # `native_matrix` written out, since each call shows in the time of a small product.
    *batch, columns = x.shape
    rows = prod(batch)
    if x.is_contiguous():
        row_stride, column_stride = columns, 1
    else:
        x = x.reshape(rows, columns)
        row_stride, column_stride = x.stride()
    outputs = weight.columns if transposed else weight.rows
    y = x.new_empty(*batch, outputs)
    dtype = DTYPES[x.dtype]
    kernel = weight.transposed_linear if transposed else weight.linear
    kernel(
        (x.data_ptr(), rows, columns, dtype, row_stride, column_stride),
        None
        if bias is None
        else (bias.data_ptr(), bias.numel(), DTYPES[bias.dtype], bias.stride()[0]),
        (y.data_ptr(), rows, outputs, dtype, outputs, 1),
        current_precision(),
        get_num_threads(),
    )
    return y


def grouped_linear(
    x: Tensor, experts: NDArray[np.int64], stack: Weight, transposed: bool
) -> Tensor:
    """`linear` of each row of x with its expert of the stack, or zeros where that is -1."""
    y = x.new_empty(len(x), stack.columns if transposed else stack.rows)
    settings = transposed, current_precision(), get_num_threads()
    stack.grouped_linear(native_matrix(x), experts, native_matrix(y), *settings)
    return y


def interleaved_linear(x: Tensor, weights: Sequence[Weight], bias: Tensor | None) -> Tensor:
    """As `linear`, with the weight whose rows i::n are the i-th of n weights."""
    count, outputs = len(weights), sum(weight.rows for weight in weights)
    inputs = native_matrix(x_rows := x.reshape(prod(x.shape[:-1]), x.shape[-1]))
    y = x.new_empty(len(x_rows), outputs)
    address, rows, _, dtype, row_stride, _ = native_matrix(y)
    for i, weight in enumerate(weights):
        part = None
        if bias is not None:
            stride = bias.stride()[0]
            first = bias.data_ptr() + i * stride * bias.element_size()
            part = first, weight.rows, DTYPES[bias.dtype], count * stride
        target = address + i * y.element_size(), rows, weight.rows, dtype, row_stride, count
        weight.linear(inputs, part, target, current_precision(), get_num_threads())
    return y.view(*x.shape[:-1], outputs)


def convolution(
    x: Tensor, filters: Sequence[Weight], window: Window, y: Tensor, bias: Tensor | None
) -> None:
    """Fills y. The i-th of n weights has the filters i::n."""
    options = None if bias is None else native_vector(bias), current_precision(), get_num_threads()
    _native.convolution(native_images(x), filters, window, native_images(y), *options)


def transposed_convolution(x: Tensor, filters: Sequence[Weight], window: Window, y: Tensor) -> None:
    settings = current_precision(), get_num_threads()
    _native.transposed_convolution(native_images(x), filters, window, native_images(y), *settings)


def native_images(tensor: Tensor) -> tuple[int, Sequence[int], DType, Sequence[int]]:
    return tensor.data_ptr(), tensor.shape, DTYPES[tensor.dtype], tensor.stride()


def uint8_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    input_scale: float,
    input_zero_point: int,
    output_scale: float | None,
    output_zero_point: int,
    relu: bool,
) -> Tensor:
    """The input is uint8. So is the result if it has a scale, and otherwise it is float32."""
    *batch, columns = x.shape
    rows, outputs = prod(batch), weight.rows
    if x.ndim != 2:
        x = x.reshape(rows, columns)
    row_stride, column_stride = x.stride()
    codes = x.data_ptr(), rows, columns, input_scale, input_zero_point, row_stride, column_stride
    biases = None if bias is None else native_vector(bias)
    if output_scale is None:
        y = x.new_empty(*batch, outputs, dtype=torch.float32)
        floats = y.data_ptr(), rows, outputs, DType.float32, outputs, 1
        weight.codes_to_floats(codes, biases, floats, relu, get_num_threads())
    else:
        y = x.new_empty(*batch, outputs)
        target = y.data_ptr(), rows, outputs, output_scale, output_zero_point, outputs, 1
        weight.codes_to_codes(codes, biases, target, relu, get_num_threads())
    return y


def _flat(tensor: Tensor) -> NDArray[np.uint8]:
    """No copy, if the tensor is contiguous."""
    return np.ascontiguousarray(tensor.numpy()).reshape(-1)


def _borrow_torch_threads() -> None:
    libraries = (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")
    for library in [*map(str, libraries), "libtorch_cpu.so"]:
        if _native.borrow_threads(library):
            return


if torch.backends.openmp.is_available():
    _borrow_torch_threads()
# Our calls start PyTorch's team, after which even its own operators would hang in a child.
os.register_at_fork(before=_native.dismiss_threads)
