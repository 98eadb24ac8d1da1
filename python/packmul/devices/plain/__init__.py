"""Decodes tiles with plain PyTorch operators, on any device, to the bits that the CPU gives."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packmul._native import Error, layouts
from packmul.devices.plain.decoders import Decoder, Floats, decoder_for
from packmul.devices.plain.tiles import LANES, Levels, Window
from packmul.devices.weight import DeviceWeight


class Tuning(NamedTuple):
    product_bytes: int
    """What a product decodes before it multiplies."""
    window_values: int
    """What one run of operators decodes."""
    converts_in_passing: bool
    """Whether an operator on mixed types is one pass over memory."""


# A CPU wants its temporaries in the cache. A GPU wants few launches.
TUNINGS = {
    "cpu": Tuning(8 << 20, 1 << 20, False),
    "cuda": Tuning(64 << 20, 32 << 20, True),
    "xpu": Tuning(64 << 20, 32 << 20, True),
}
_OTHER_DEVICES = Tuning(32 << 20, 16 << 20, False)


class PlainEngine:
    """An `Engine` that decodes window by window, so that temporaries stay small."""

    def slab_bytes(self, weight: DeviceWeight) -> int:
        return _tuning(weight.tiles).product_bytes

    def decode(self, weight: DeviceWeight, out: Tensor, divisor: Tensor | None) -> None:
        decoder = decoder_for(weight.format, weight.tiles)
        first, last = weight.first_row, weight.first_row + weight.rows
        for window, columns, most_rows in _bands(weight, decoder):
            height = most_rows // LANES * LANES
            for top in range(first - first % LANES, last, height):
                begin, end = max(top, first), min(top + height, last)
                part = window._replace(first_tile=top // LANES, count=-(-(end - top) // LANES))
                place = out[begin - first : end - first, columns]
                is_unscaled = divisor is None and weight.scale == 1
                if isinstance(decoder, Floats) and is_unscaled and decoder.can_copy(part, place):
                    decoder.copy(part, place)
                    continue
                levels = decoder(part).some_rows(begin - top, end - begin)
                _write(levels, weight, part, place, None if divisor is None else divisor[columns])

    def decode_rows(self, weight: DeviceWeight, indices: Tensor, out: Tensor) -> None:
        decoder = decoder_for(weight.format, weight.tiles)
        for window, columns, height in _bands(weight, decoder):
            for top in range(0, len(indices), height):
                rows = _stored_rows(weight, indices[top : top + height])
                part = window._replace(count=len(rows), picks=(rows // LANES, rows % LANES))
                _write(decoder(part), weight, part, out[top : top + height, columns], None)

    def fused_linear(
        self, x: Tensor, weight: DeviceWeight, bias: Tensor | None, divisor: Tensor | None
    ) -> Tensor | None:
        return None


engine = PlainEngine()


def _tuning(tensor: Tensor) -> Tuning:
    return TUNINGS.get(tensor.device.type, _OTHER_DEVICES)


def _bands(weight: DeviceWeight, decoder: Decoder) -> Iterator[tuple[Window, slice, int]]:
    """Windows on ranges of columns, their place in the view, and the rows to take at a time."""
    values = _tuning(weight.tiles).window_values // decoder.cost
    record = decoder.record_columns
    width = max(values // LANES // record, 1) * record
    first, last = weight.first_column, weight.first_column + weight.columns
    for left in range(first - first % record, last, width):
        right = min(left + width, last)
        window = Window(
            weight.tiles,
            layouts.tile_bytes(weight.format, weight.stored_columns),
            layouts.head_bytes(weight.format, weight.stored_columns),
            first_column=left,
            columns=-(-(right - left) // record) * record,
            count=0,
            stored_tiles=-(-weight.stored_rows // LANES),
        )
        yield (
            window,
            slice(max(left - first, 0), right - first),
            max(values // window.columns, LANES),
        )


def _stored_rows(weight: DeviceWeight, indices: Tensor) -> Tensor:
    """The look-up checks the indices as the device checks any embedding's, without a wait."""
    rows = torch.arange(weight.first_row, weight.first_row + weight.rows, device=indices.device)
    try:
        return rows.index_select(0, indices)
    except IndexError:
        index = next(it for it in indices.tolist() if not 0 <= it < weight.rows)
        raise Error(
            f"embedding: index {index} is out of range for a weight of {weight.rows} rows."
        ) from None


def _write(
    levels: Levels, weight: DeviceWeight, window: Window, out: Tensor, divisor: Tensor | None
) -> None:
    if out.shape[1] == window.columns and weight.scale == 1 and divisor is None:
        levels.write(out, _tuning(out).converts_in_passing)
        return
    values = levels.in_float32()
    values = values.narrow(1, max(weight.first_column - window.first_column, 0), out.shape[1])
    if weight.scale != 1:
        values.mul_(weight.scale)
    if divisor is not None:
        values.div_(divisor)
    out.copy_(values)
