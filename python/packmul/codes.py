"""Between weights in the grouped formats and their codes, scales and zero points."""

from math import prod

import torch
from torch import Tensor

from packmul._base.formats import format_info, names_scale_type, takes_options
from packmul._base.tensors import DTYPES, as_numbers, check_dtype
from packmul._native import Error, Format
from packmul._storage.geometry import Geometry
from packmul._storage.storage import Storage
from packmul.blocks import check_shape, device_of
from packmul.devices import cpu
from packmul.tensor import PackedTensor

_BLOCK_ROWS = 128
#: The type besides uint8 whose bytes are a format's codes.
_CODE_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxint8": torch.int8,
}


def from_codes(
    codes: Tensor,
    format: str,
    scales: Tensor | float,
    zero_points: Tensor | int | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
) -> PackedTensor:
    """Packs a weight that is quantized already, without rounding anything.

    Args:
        codes: one for each value, as uint8 or in the format's own 8-bit type.
        format: a grouped format, such as "int4", "nf4" or "fp8".
        scales: floats of shape [..., groups], or what broadcasts to that. With scaling="block",
            one for each block of 128 x 128 will do too.
        zero_points: integers in the same way, for the formats that have them.
        group_size, scaling, scale_dtype: as in `quantize`. `scale_dtype` is the scales' own by
            default, and must hold them exactly.
    """
    check_dtype("from_codes", "the dtype", dtype)
    scales = as_numbers("from_codes", "the scales", scales)
    info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=scale_dtype)
    is_open = scale_dtype is None and not names_scale_type(format)
    if is_open and takes_options(info):
        own = scales.dtype if scales.dtype in DTYPES else torch.float32
        info = format_info(format, group_size=group_size, scaling=scaling, scale_dtype=own)
    if not info.is_grouped:
        raise Error(f"from_codes: {info.name} is no grouped format. Use from_blocks.")
    device, codes = device_of(codes), _checked_codes(codes, info)
    *leading, columns = Geometry.contiguous(codes.shape).without_window().shape
    groups = (*leading, cpu.group_count(info, columns))
    scales = _for_each_group("the scales", _checked_scales(scales), info, groups)
    zeros = _checked_zero_points(zero_points, info)
    if zeros is not None:
        zeros = _for_each_group("the zero points", zeros, info, groups)
    weight = cpu.from_codes(codes.reshape(prod(leading), columns), scales, zeros, info)
    storage = Storage.of_weight(weight, None, device)
    return PackedTensor._wrap(storage, Geometry.contiguous(codes.shape), dtype)


def to_codes(weight: PackedTensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """A grouped weight's uint8 codes, and a scale and a uint8 zero point, if any, for each group.

    The scales are in the format's `scale_dtype`. They are float32 if it has none, or if the weight
    has a `scale`, which they then include.
    """
    if not isinstance(weight, PackedTensor) or not weight._storage.format.is_grouped:
        kind = weight.format if isinstance(weight, PackedTensor) else type(weight).__name__
        raise Error(f"to_codes: the weight must be packed in a grouped format, not {kind}.")
    storage, view = weight._storage, weight._geometry.without_window()
    if storage.additions is not None:
        raise Error(
            "to_codes: codes cannot hold this weight's input scale, input order, delta or adapters."
        )
    if (blocks := storage.blocks("to_codes", view)) is None:
        raise Error(
            "to_codes: this view's rows do not start where groups do. If it is transposed, call "
            "t() first."
        )
    *leading, columns = view.shape or (1,)
    rows = cpu.from_blocks(blocks.view(-1).numpy(), storage.format, prod(leading), columns)
    codes, scales, zeros = cpu.to_codes(rows)
    groups = (*leading, scales.shape[1])
    if storage.scale == 1:
        scales = scales.to(weight.format_options.get("scale_dtype", torch.float32))
    else:
        scales *= storage.scale
    return (
        codes.view(weight.shape).to(weight.device),
        scales.view(groups).to(weight.device),
        None if zeros is None else zeros.view(groups).to(weight.device),
    )


def _checked_codes(given: object, format: Format) -> Tensor:
    codes = as_numbers("from_codes", "the codes", given)
    allowed = dict.fromkeys([torch.uint8, _CODE_TYPES.get(format.base_name, torch.uint8)])
    if codes.dtype not in allowed:
        types = " or ".join(map(str, allowed))
        raise Error(f"from_codes: the codes of {format.name} are {types}, not {codes.dtype}.")
    check_shape("from_codes", codes.shape)
    return codes.view(torch.uint8)


def _checked_scales(scales: Tensor) -> Tensor:
    if not scales.is_floating_point():
        raise Error(f"from_codes: the scales must be floats, not {scales.dtype}.")
    if scales.dtype == torch.float64 and (scales.float() != scales).any():
        raise Error("from_codes: float32 cannot hold these float64 scales exactly.")
    return scales.float()


def _checked_zero_points(given: object, format: Format) -> Tensor | None:
    if (given is not None) != format.has_zero_points:
        verb = "needs" if format.has_zero_points else "has no"
        raise Error(f"from_codes: {format.name} {verb} zero points.")
    if given is None:
        return None
    zeros = as_numbers("from_codes", "the zero points", given)
    if zeros.is_floating_point() or zeros.is_complex():
        raise Error(f"from_codes: the zero points must be integers, not {zeros.dtype}.")
    wide = zeros.long()
    if len(outside := wide[(wide < 0) | (wide > 255)]):
        raise Error(f"from_codes: a zero point is 0 to 255, not {int(outside[0])}.")
    return zeros.to(torch.uint8)


def _for_each_group(what: str, numbers: Tensor, format: Format, groups: tuple[int, ...]) -> Tensor:
    """A contiguous matrix with a row for each of the weight's."""
    given = list(numbers.shape)
    has_blocks = format.scaling == "block" and min(len(given), len(groups)) > 1
    if has_blocks and given[-2] == -(-groups[-2] // _BLOCK_ROWS):
        numbers = numbers.repeat_interleave(_BLOCK_ROWS, -2)[..., : groups[-2], :]
    try:
        numbers = numbers.expand(groups)
    except RuntimeError:
        raise Error(
            f"from_codes: {what} of these codes in {format.name} have the shape {list(groups)}, "
            f"which {given} does not broadcast to."
        ) from None
    return numbers.contiguous().view(prod(groups[:-1]), groups[-1])
