"""Hands tensors on a GPU to the CUDA kernels."""

from torch import Tensor, uint8

from packmul._base.precision import current_precision
from packmul._base.tensors import DTYPES, native_matrix, native_vector
from packmul.devices.cuda.card import Card
from packmul.devices.weight import DeviceWeight

# A smaller slab leaves the last wave of a large GPU's matmul half empty.
_SLAB_BYTES = 64 << 20


class CudaEngine:
    def __init__(self, card: Card) -> None:
        self.card, self.kernels = card, card.kernels

    def slab_bytes(self, weight: DeviceWeight) -> int:
        return _SLAB_BYTES

    def decode(self, weight: DeviceWeight, out: Tensor, divisor: Tensor | None) -> None:
        self._decode(weight, 0, 0 if divisor is None else divisor.data_ptr(), out)

    def decode_rows(self, weight: DeviceWeight, indices: Tensor, out: Tensor) -> None:
        self._decode(weight, indices.data_ptr(), 0, out)

    def fused_linear(
        self, x: Tensor, weight: DeviceWeight, bias: Tensor | None, divisor: Tensor | None
    ) -> Tensor | None:
        card, kernels, tiles, outputs = self.card, self.kernels, weight.tiles, weight.rows
        address, size = tiles.data_ptr(), tiles.numel()
        (rows, columns), dtype, precision = x.shape, DTYPES[x.dtype], current_precision()
        needed = kernels.scratch_bytes(address, size, weight, rows, dtype, precision, card.index)
        if needed is None:
            return None
        y = x.new_empty(rows, outputs)
        scratch = x.new_empty(needed, dtype=uint8) if needed else None
        card.launch(
            kernels.linear,
            address,
            size,
            weight,
            (x.data_ptr(), rows, columns, dtype, *x.stride()),
            None if bias is None else native_vector(bias),
            0 if divisor is None else divisor.data_ptr(),
            (y.data_ptr(), rows, outputs, dtype, outputs, 1),
            precision,
            0 if scratch is None else scratch.data_ptr(),
        )
        return y

    def _decode(self, weight: DeviceWeight, indices: int, divisors: int, out: Tensor) -> None:
        tiles = weight.tiles.data_ptr(), weight.tiles.numel()
        self.card.launch(self.kernels.decode, *tiles, weight, indices, divisors, native_matrix(out))
