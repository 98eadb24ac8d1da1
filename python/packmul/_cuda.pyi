from packmul._native import DType, Precision, _Matrix, _Operand, _Vector
from packmul.devices.weight import DeviceWeight

def architecture(device: int, /) -> int: ...
def decode(
    tiles: int,
    size: int,
    weight: DeviceWeight,
    indices: int,
    divisors: int,
    values: _Matrix,
    device: int,
    stream: int,
    /,
) -> None: ...
def scratch_bytes(
    tiles: int,
    size: int,
    weight: DeviceWeight,
    rows: int,
    dtype: DType,
    precision: Precision,
    device: int,
    /,
) -> int | None: ...
def linear(
    tiles: int,
    size: int,
    weight: DeviceWeight,
    x: _Matrix,
    bias: _Vector | None,
    divisors: int,
    y: _Matrix,
    precision: Precision,
    scratch: int,
    device: int,
    stream: int,
    /,
) -> None: ...
def raise_peaks(
    values: _Matrix,
    block_rows: int,
    block_columns: int,
    only_finite: bool,
    peaks: int,
    device: int,
    stream: int,
    /,
) -> None: ...
def quantize_operand(
    values: _Matrix,
    operand: _Operand,
    tensor_scale: int,
    least_peaks: int,
    rounds_up: bool,
    seed: int | None,
    seed_on_device: int,
    first_row: int,
    device: int,
    stream: int,
    /,
) -> None: ...
def dequantize_operand(
    operand: _Operand, tensor_scale: int, values: _Matrix, device: int, stream: int, /
) -> None: ...
