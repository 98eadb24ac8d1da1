"""Products and lookups on one device, built from an engine's decoder and PyTorch's matmul.

None of them waits for the device, so a CUDA graph can capture them.
"""

from collections.abc import Iterator, Sequence
from ctypes import c_float
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, strided

from packmul._base.precision import current_precision
from packmul._base.tensors import PLAIN_TYPES, gather_columns, inverse_permutation
from packmul._native import Error, Precision, layouts
from packmul.devices.arithmetic import exact_float_type
from packmul.devices.weight import DeviceWeight, MatrixAdditions

# Whole tiles of a GPU's matmul and whole blocks if they fit, or else steps, tiles or vectors.
_UNITS = 256, 32, 16, 8, 1
# float32 holds any sum of this many products of bytes. Even bfloat16 holds the bytes themselves.
_EXACT_COLUMNS = 512


class Engine(Protocol):
    """What a way of computing on a device supplies. `DeviceKernels` builds all else.

    Every tensor is plain and on the weight's device, and no weight is empty. A `divisor` is
    float32, with a value for each column. No method waits for the device.
    """

    def slab_bytes(self, weight: DeviceWeight) -> int:
        """The most that a product may decode at a time."""

    def decode(self, weight: DeviceWeight, out: Tensor, divisor: Tensor | None) -> None:
        """Fills a contiguous float matrix with the CPU's float32 values, divided and rounded."""

    def decode_rows(self, weight: DeviceWeight, indices: Tensor, out: Tensor) -> None:
        """The same for some rows. The indices are a contiguous vector of int64."""

    def fused_linear(
        self, x: Tensor, weight: DeviceWeight, bias: Tensor | None, divisor: Tensor | None
    ) -> Tensor | None:
        """`(x / divisor) @ weight.T + bias` for a matrix x, or None if slabs are the better way."""


class _Adapted(NamedTuple):
    """A weight with additions. Its delta and adapters are cut to the channels already."""

    base: DeviceWeight
    additions: MatrixAdditions

    @property
    def rows(self) -> int:
        return self.base.rows

    def to_tiles(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The input of each column of the tiles, and what divides it."""
        channels, scale, order, *_ = self.additions
        if order is None:
            return x, scale
        if x.shape[-1] != len(order):
            x = torch.constant_pad_nd(x, (channels.start, len(order) - channels.stop))
        return gather_columns(x, order), None if scale is None else scale.index_select(0, order)

    def to_channels(self, values: Tensor) -> Tensor:
        channels, scale, order, *_ = self.additions
        if order is not None:
            values = gather_columns(values, inverse_permutation(order)[channels])
        return values if scale is None else values.div_(scale[channels])


_Operand = DeviceWeight | _Adapted


class DeviceKernels:
    """The functions of `cpu` that `Kernels` names, for a `DeviceWeight`."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine, self.device = engine, device

    def is_plain(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.device == self.device
            and tensor.layout is strided
            and not tensor.is_nested
            and not tensor.is_neg()
        )

    def dequantize(self, weight: DeviceWeight, dtype: torch.dtype) -> Tensor:
        values = weight.tiles.new_empty(weight.rows, weight.columns, dtype=dtype)
        if weight.rows and weight.columns:
            self.engine.decode(weight, values, None)
        return values

    def with_additions(self, weight: DeviceWeight, additions: MatrixAdditions) -> "_Adapted":
        """It computes nothing, since a CUDA graph may be capturing."""
        channels, scale, order, adapters, delta = additions
        adapters = adapters and (adapters[0][:, channels], *adapters[1:])
        delta = None if delta is None else delta[:, channels]
        return _Adapted(weight, MatrixAdditions(channels, scale, order, adapters, delta))

    def dequantize_rows(self, weight: _Operand, indices: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(weight, _Adapted):
            values = weight.to_channels(self.dequantize_rows(weight.base, indices, torch.float32))
            if weight.additions.delta is not None:
                values += torch.embedding(weight.additions.delta, indices)
            if weight.additions.adapters is not None:
                down, up, gains = weight.additions.adapters
                values += (torch.embedding(up, indices) * gains) @ down
            return values.to(dtype)
        values = weight.tiles.new_empty((*indices.shape, weight.columns), dtype=dtype)
        rows = _checked_rows(indices.reshape(-1), weight.rows)
        if values.numel():
            self.engine.decode_rows(weight, rows, values.view(-1, weight.columns))
        return values

    def linear(
        self, x: Tensor, weight: _Operand, bias: Tensor | None, transposed: bool = False
    ) -> Tensor:
        if isinstance(weight, DeviceWeight):
            return self._product(x, weight, bias, None, transposed)
        base, (_, scale, order, adapters, delta) = weight
        maps_outputs = transposed and (scale is not None or order is not None)
        # What is yet to be divided or added to keeps all its digits.
        inputs = x.float() if maps_outputs or delta is not None else x
        if maps_outputs:
            y = weight.to_channels(self._product(inputs, base, None, None, transposed))
            y = y if bias is None else y.add_(bias)
        else:
            inputs, divisor = weight.to_tiles(inputs)
            y = self._product(inputs, base, bias, divisor, transposed)
        if delta is not None:
            dtype = x.dtype if delta.dtype == x.dtype else torch.float32
            y += x.to(dtype) @ (delta if transposed else delta.t()).to(dtype)
        if adapters is not None:
            down, up, gains = adapters
            self._add_low_rank(y, x, *((up.t(), down.t()) if transposed else (down, up)), gains)
        return y.to(x.dtype)

    def interleaved_linear(
        self, x: Tensor, weights: Sequence[_Operand], bias: Tensor | None
    ) -> Tensor:
        count = len(weights)
        y = x.new_empty(*x.shape[:-1], sum(weight.rows for weight in weights))
        for i, weight in enumerate(weights):
            y[..., i::count] = self.linear(x, weight, None if bias is None else bias[i::count])
        return y

    def picked_linear(
        self, x: Tensor, stack: DeviceWeight, rows: int, picks: Tensor, transposed: bool
    ) -> Tensor | None:
        """`x[i] @ matrix.T`, or `x[i] @ matrix`, for the stack's `picks[i]`-th matrix of `rows`.

        It decodes a matrix for each pick. None means that reading the picks on the host is cheaper.
        """
        dtype = self._slab_type(x, is_scaled=stack.scale != 1)
        step = self.engine.slab_bytes(stack) // (rows * stack.columns * dtype.itemsize)
        if step < len(picks) and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        indices = torch.arange(rows, device=self.device).add(picks[:, None], alpha=rows)
        decoded, parts = torch.float32 if dtype == torch.float64 else dtype, []
        for inputs, some in zip(x.split(step or 1), indices.split(step or 1), strict=True):
            matrices = self.dequantize_rows(stack, some, decoded).to(dtype)
            parts.append(torch.bmm(inputs.to(dtype), matrices if transposed else matrices.mT))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(x.dtype)

    def uint8_linear(
        self,
        x: Tensor,
        weight: DeviceWeight,
        bias: Tensor | None,
        input_scale: float,
        input_zero_point: int,
        output_scale: float | None,
        output_zero_point: int,
        relu: bool,
    ) -> Tensor:
        """With exact sums and the CPU's order of operations."""
        scales = _row_scales(weight)
        inputs = x.reshape(prod(x.shape[:-1]), weight.columns).float() - input_zero_point
        sums = (
            _integer_sums(self.engine, inputs, weight, scales)
            .float()
            .view(*x.shape[:-1], weight.rows)
        )
        units = scales * weight.scale * input_scale
        bias = torch.zeros_like(units) if bias is None else bias.detach().float()
        if output_scale is None:
            y = sums * units + bias
            return y.relu_() if relu else y
        # A tensor, since a GPU would multiply by the reciprocal of a number.
        step = units.new_full((), c_float(output_scale).value)
        offsets = bias / units
        # With a unit of zero, or nearly so, the bias is all that counts.
        levels = torch.where(offsets.isfinite(), (sums + offsets) * (units / step), bias / step)
        codes = levels.round_() + output_zero_point
        return codes.clamp_(output_zero_point if relu else 0, 255).to(torch.uint8)

    def _product(
        self,
        x: Tensor,
        weight: DeviceWeight,
        bias: Tensor | None,
        divisor: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        divisor = None if divisor is None else divisor.contiguous()
        if not transposed and weight.rows and x.numel():
            is_matrix = x.ndim == 2
            inputs = x.contiguous() if is_matrix else x.contiguous().view(-1, weight.columns)
            y = self.engine.fused_linear(
                inputs, weight, None if bias is None else bias.contiguous(), divisor
            )
            if y is not None:
                return y if is_matrix else y.view(*x.shape[:-1], weight.rows)
        y = x.new_empty(*x.shape[:-1], weight.columns if transposed else weight.rows)
        if x.numel() == 0 or y.numel() == 0:
            return y.zero_() if bias is None else y.copy_(bias)
        dtype = self._slab_type(x, is_scaled=weight.scale != 1 or divisor is not None)
        inputs, outputs = x.reshape(-1, x.shape[-1]).to(dtype), y.view(-1, y.shape[-1])
        for place, slab in _slabs(self.engine, weight, dtype, divisor, by_columns=transposed):
            right, out = slab if transposed else slab.t(), outputs[:, place]
            if dtype != x.dtype:  # the bias keeps all its digits
                torch.add(torch.mm(inputs, right), 0 if bias is None else bias[place], out=out)
            elif bias is None:
                torch.mm(inputs, right, out=out)
            else:
                torch.addmm(bias[place].to(dtype), inputs, right, out=out)
        return y

    def _add_low_rank(self, y: Tensor, x: Tensor, down: Tensor, up: Tensor, gains: Tensor) -> None:
        # Not in float16, whose range the values between the two factors may leave.
        dtype, rows = self._arithmetic(x, torch.float32), prod(x.shape[:-1])
        inputs, outputs = x.reshape(rows, x.shape[-1]).to(dtype), y.view(rows, y.shape[-1])
        hidden = torch.mm(inputs, down.t().to(dtype)).mul_(gains)
        if dtype == y.dtype:
            outputs.addmm_(hidden, up.t().to(dtype))
        else:
            outputs.add_(torch.mm(hidden, up.t().to(dtype)))

    def _slab_type(self, x: Tensor, *, is_scaled: bool) -> torch.dtype:
        """A scale may take the decoded values out of float16's range."""
        return self._arithmetic(
            x, torch.float32 if is_scaled and x.dtype == torch.half else x.dtype
        )

    def _arithmetic(self, x: Tensor, wanted: torch.dtype) -> torch.dtype:
        """The type in which to multiply x. It is no coarser in `fast`, since only a look at the
        result could tell what that has cost, and looking would wait for the device."""
        is_exact = current_precision() is Precision.exact and x.dtype == wanted == torch.float32
        return exact_float_type(self.device) if is_exact else wanted


def _checked_rows(indices: Tensor, rows: int) -> Tensor:
    """As int64. Off the CPU a bad index is PyTorch's to report, as in a dense lookup."""
    if indices.is_cpu or rows == 0:
        for index in indices[(indices < 0) | (indices >= rows)][:1].tolist():
            raise Error(f"embedding: index {index} is out of range for a weight of {rows} rows.")
    return torch.arange(rows, device=indices.device).index_select(0, indices)


def _slabs(
    engine: Engine,
    weight: DeviceWeight,
    dtype: torch.dtype,
    divisor: Tensor | None = None,
    *,
    by_columns: bool = False,
) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows or columns with their values, each valid until the next is asked for.

    They share one buffer, so the weight is never dense as a whole. Only rows take a divisor.
    """
    count, length = (weight.columns, weight.rows) if by_columns else (weight.rows, weight.columns)
    step = slab_size(count, engine.slab_bytes(weight) // (length * dtype.itemsize))
    decoded = torch.float32 if dtype == torch.float64 else dtype
    buffer = weight.tiles.new_empty(step * length, dtype=decoded)
    for first in range(0, count, step):
        size = min(step, count - first)
        rectangle = (0, length, first, size) if by_columns else (first, size, 0, length)
        part = weight.slice(*rectangle)
        slab = buffer.as_strided((part.rows, part.columns), (part.columns, 1))
        engine.decode(part, slab, divisor)
        yield slice(first, first + size), slab if decoded == dtype else slab.to(dtype)


def slab_size(count: int, most: int) -> int:
    """For the fewest slabs of at most `most`, as even as their unit allows. It is at least 1."""
    if count <= most:
        return count
    most = max(1, most)
    unit = next(unit for unit in _UNITS if unit <= most)
    units = -(-count // unit)
    slab_count = -(-units // (most // unit))
    return -(-units // slab_count) * unit


def _integer_sums(engine: Engine, inputs: Tensor, weight: DeviceWeight, scales: Tensor) -> Tensor:
    sums = inputs.new_zeros(len(inputs), weight.rows, dtype=torch.int64)
    if sums.numel() == 0 or weight.columns == 0:
        return sums
    for rows, slab in _slabs(engine, weight._replace(scale=1.0), torch.float32):
        codes = slab.div_(scales[rows, None]).nan_to_num_(0, 0, 0).round_()
        for first in range(0, weight.columns, _EXACT_COLUMNS):
            columns = slice(first, first + _EXACT_COLUMNS)
            sums[:, rows].add_(torch.mm(inputs[:, columns], codes[:, columns].t()).long())
    return sums


def _row_scales(weight: DeviceWeight) -> Tensor:
    """Each tile starts with those of its rows."""
    tile_count = -(-weight.stored_rows // layouts.tile_rows)
    stride = layouts.tile_bytes(weight.format, weight.stored_columns)
    tiles = weight.tiles[: tile_count * stride].view(tile_count, stride)
    heads = tiles.narrow(1, layouts.row_scales_at, layouts.tile_rows * torch.float32.itemsize)
    scales = heads.clone(memory_format=torch.contiguous_format).view(-1).view(torch.float32)
    return scales[weight.first_row : weight.first_row + weight.rows]
