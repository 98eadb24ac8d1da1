"""Checks kernels against the CPU before their first use, so that no card gives wrong numbers."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from packmul._base.internals import DisableTorchDispatch, DisableTorchFunction
from packmul._base.precision import precision
from packmul._native import Format
from packmul.devices import cpu
from packmul.devices.cuda.card import Card
from packmul.devices.cuda.engine import CudaEngine
from packmul.devices.weight import DeviceWeight

# Rows so long that a warp of each kernel takes several turns, and tiles for several blocks.
_ROWS, _COLUMNS = 35, 8448
# Rows, type, mode and bound. Between them they reach each fused kernel.
_PRODUCTS = (
    (1, torch.bfloat16, "fast", 0.012),
    (3, torch.float32, "exact", 1e-5),
    (5, torch.bfloat16, "fast", 0.012),
    (11, torch.bfloat16, "fast", 0.012),
    (35, torch.bfloat16, "fast", 0.012),
)


def passes(card: Card, subject: str, trial: Callable[[], str | None]) -> bool:
    """The trial gives what went wrong, if anything did. That is then a warning."""
    try:
        with DisableTorchDispatch(), DisableTorchFunction():
            fault = trial()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        fault = str(error)
    if fault is not None:
        card.rejected.append(subject)
        warnings.warn(
            f"packmul: the CUDA kernels for {subject} failed their check on {card.device} "
            f"({fault}). PyTorch's operators take their place, which is slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return fault is None


def try_products(engine: CudaEngine, format: Format) -> str | None:
    device, generator = engine.card.device, torch.Generator("cpu").manual_seed(0)

    def gaussian(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    packed = cpu.quantize(gaussian(_ROWS, _COLUMNS), format)
    values = cpu.dequantize(packed, torch.float32)
    tiles = torch.from_numpy(packed.tiles()).to(device)
    weight = DeviceWeight.whole(tiles, format, _ROWS, _COLUMNS, packed.scale)

    decoded = torch.full_like(values, torch.nan, device=device)
    engine.decode(weight, decoded, None)
    if not torch.equal(decoded.cpu(), values):
        return "decoded values differ from the CPU's"
    for rows, dtype, mode, bound in _PRODUCTS:
        x, bias = gaussian(rows, _COLUMNS).to(dtype), gaussian(_ROWS)
        with precision(mode):
            y = engine.fused_linear(x.to(device), weight, bias.to(device), None)
        expected = x.double() @ values.double().t() + bias
        if y is not None and not (y.cpu() - expected).norm() <= bound * expected.norm():
            return f"a product of {rows} x {_COLUMNS} inputs differs from the CPU's"
    return None
